stoker_library(schedule USES cache)
