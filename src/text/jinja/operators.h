#pragma once

#include <compare>

#include "text/jinja/arena.h"

// Python's operators. All throw Error where Python raises.
namespace stoker::jinja {

using Operator = Value (*)(Arena&, const Value& left, const Value& right);

// By spelling, from "+" to "not in". Null for anything else.
Operator find_operator(std::string_view spelling);

bool equal(Arena& arena, const Value& left, const Value& right);
std::partial_ordering order(Arena& arena, const Value& left, const Value& right);
bool contains(Arena& arena, const Value& container, const Value& item);
Value add(Arena& arena, const Value& left, const Value& right);
Value subtract(Arena& arena, const Value& left, const Value& right);
Value modulo(Arena& arena, const Value& left, const Value& right);

}  // namespace stoker::jinja
