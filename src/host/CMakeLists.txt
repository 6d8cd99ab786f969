stoker_library(host USES base)
