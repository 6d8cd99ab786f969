#pragma once

#include "text/jinja/builtins.h"

// Python's two ways to fill a pattern. Widths and precisions are refused.
namespace stoker::jinja {

// `pattern % values`, with %s, %d and %%.
Text format_with_percents(Arena& arena, Text pattern, std::span<const Value> values);

// `self.format(...)`, with {}, {0} and {name}.
Value format_with_braces(const Call& call);

}  // namespace stoker::jinja
