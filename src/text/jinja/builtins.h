#pragma once

#include <map>
#include <span>
#include <string>

#include "text/jinja/arena.h"

namespace stoker::jinja {

// The arguments of a filter, test, method or function.
struct Call {
  Arena& arena;
  Value self;  // What is filtered or tested, or a method's receiver.
  std::span<const Value> arguments;
  std::span<const std::string> keywords;  // The names of the last arguments.

  std::span<const Value> positional() const { return arguments.first(arguments.size() - keywords.size()); }
  const Value* find_keyword(std::string_view name) const;

  // An argument by position or by name. Without a fallback it is required.
  Value get(size_t position, std::string_view name) const;
  Value get(size_t position, std::string_view name, const Value& fallback) const;

  // `str(self)` and the items of `self`, charged to the arena for one pass.
  Text scan_text() const;
  std::span<const Value> scan_items() const;
};

using Builtins = std::map<std::string_view, Builtin>;

const Builtins& string_methods();
const Builtins& value_filters();
const Builtins& sequence_filters();
const Builtins& value_tests();
const Builtins& global_functions();

// Each gives null for a name that it does not know.
Builtin find_method(const Value& receiver, std::string_view name);
Builtin find_filter(std::string_view name);
Builtin find_test(std::string_view name);
Builtin find_global(std::string_view name);

}  // namespace stoker::jinja
