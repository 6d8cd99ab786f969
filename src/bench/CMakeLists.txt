stoker_library(bench USES net host LINK nlohmann_json::nlohmann_json PkgConfig::utf8proc)
