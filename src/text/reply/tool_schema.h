#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "text/reply/json_text.h"

namespace stoker::reply {

struct ToolDefinition {
  std::string name;
  const nlohmann::ordered_json* parameters;  // Always an object.
};

// Borrows `tools`, which may be null. Throws Error for a tool without a name.
std::vector<ToolDefinition> read_tool_definitions(const nlohmann::ordered_json* tools);

// Whether a keyword only describes, and never makes a value invalid.
bool is_annotation(std::string_view keyword);

// What a schema says of a value that is written as bare text, where quotes do not show its type.
struct ValueShape {
  JsonTypes types = 0;
  bool takes_any_text = false;
  std::vector<std::string> words;  // Strings that it takes besides.
  bool is_exact = true;            // The above says all about the strings, and about null.
};

// Reads the shapes of one request's tools. References can multiply the work, so all of it shares one limit.
class ShapeReader {
 public:
  // References are looked up in `document`. Throws Error past the limit.
  ValueShape shape_of(const nlohmann::ordered_json& schema, const nlohmann::ordered_json& document);

 private:
  size_t work_ = 0;
};

}  // namespace stoker::reply
