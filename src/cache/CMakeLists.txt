stoker_library(cache USES step)
