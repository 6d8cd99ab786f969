stoker_library(hub USES net formats)
