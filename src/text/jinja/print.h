#pragma once

#include <optional>

#include "text/jinja/arena.h"

namespace stoker::jinja {

// Python's `str(value)`; an undefined value gives nothing.
void print(Writer& out, const Value& value);
Value to_string(Arena& arena, const Value& value);

// The arguments of Python's `json.dumps`.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator = ", ";
  Text key_separator = ": ";
};

Text to_json(Arena& arena, const Value& value, const JsonStyle& style);

Markup escape_html(Arena& arena, const Value& value);

}  // namespace stoker::jinja
