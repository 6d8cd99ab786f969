stoker_library(plan USES model host LINK nlohmann_json::nlohmann_json)
