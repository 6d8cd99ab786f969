stoker_library(host USES base LINK ${CMAKE_DL_LIBS})
