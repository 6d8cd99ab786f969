stoker_library(step USES base)
