#pragma once

#include "text/jinja/arena.h"

// Tools, calls and results as plain text in Hermes's form, for templates that know nothing of them.
namespace stoker::jinja {

Text describe_tools(Arena& arena, const Value& tools);
Text write_calls(Arena& arena, const Value& content, std::span<const Value> calls);
Text write_result(Arena& arena, const Value& content);

}  // namespace stoker::jinja
