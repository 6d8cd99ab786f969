stoker_library(formats USES base LINK nlohmann_json::nlohmann_json)
