stoker_library(server USES engine text net LINK PkgConfig::prometheus)
