#pragma once

#include <string_view>

#include <nlohmann/json_fwd.hpp>

namespace stoker {

// Parses a JSON object that is shallow enough to copy and print. Throws Error, which names `origin`.
nlohmann::json parse_json_object(std::string_view text, std::string_view origin);

}  // namespace stoker
