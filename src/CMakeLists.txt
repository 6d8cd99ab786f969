foreach(folder base host net formats hub image text step device blocks models runner plan state schedule progressive engine
               generate server tools/flags tools/bench tools/guard tools/tune cli)
  add_subdirectory(${folder})
endforeach()
