stoker_library(model USES formats)
