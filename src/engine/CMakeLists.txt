stoker_library(engine USES schedule execute)
