stoker_library(execute USES plan device step LINK PkgConfig::xxhash)
