stoker_library(plan USES model host)
