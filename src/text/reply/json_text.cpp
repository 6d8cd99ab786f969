#include "text/reply/json_text.h"

#include <nlohmann/json.hpp>

namespace stoker::reply {

JsonTypes type_of_json(std::string_view json) {
  if (!nlohmann::ordered_json::accept(json)) return 0;
  switch (json[json.find_first_not_of(" \t\r\n")]) {
    case 'n': return kNull;
    case 't':
    case 'f': return kBoolean;
    case '"': return kString;
    case '[': return kArray;
    case '{': return kObject;
    default: return kNumber;
  }
}

std::string escape_json(std::string_view text) {
  const std::string quoted = quote_json(text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string quote_json(std::string_view text) {
  return nlohmann::ordered_json(text).dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

std::optional<std::string> unquote_json(std::string_view json) {
  if (type_of_json(json) != kString) return std::nullopt;
  return nlohmann::ordered_json::parse(json).get<std::string>();
}

}  // namespace stoker::reply
