stoker_library(device USES formats host)
