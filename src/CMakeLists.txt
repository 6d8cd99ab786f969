foreach(folder base host net formats hub text model plan step cache schedule device execute engine server bench cli)
  add_subdirectory(${folder})
endforeach()
