stoker_library(execute USES plan device step LINK PkgConfig::xxhash)
set_source_files_properties(tiers/binding.cpp PROPERTIES COMPILE_DEFINITIONS STOKER_VERSION="${PROJECT_VERSION}")
