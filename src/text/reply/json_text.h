#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace stoker::reply {

// A set of JSON's types. Integers count as numbers.
using JsonTypes = uint8_t;
constexpr JsonTypes kNull = 1, kBoolean = 2, kNumber = 4, kString = 8, kArray = 16, kObject = 32,
                    kAnyType = 63;

// The type of the one value that `json` holds, or none if it is not JSON.
JsonTypes type_of_json(std::string_view json);

std::string escape_json(std::string_view text);
std::string quote_json(std::string_view text);
std::optional<std::string> unquote_json(std::string_view json);  // Nothing unless `json` is one string.

}  // namespace stoker::reply
