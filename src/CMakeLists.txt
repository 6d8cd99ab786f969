foreach(folder base host net formats hub text model plan step cache schedule device execute engine server bench tune cli)
  add_subdirectory(${folder})
endforeach()
