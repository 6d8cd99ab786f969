#include "text/jinja/format.h"

#include <charconv>

#include "base/error.h"
#include "text/jinja/print.h"

namespace stoker::jinja {
namespace {

const Value& field_value(const Call& call, std::string_view field, size_t& next_position) {
  if (const Value* named = call.find_keyword(field)) return *named;
  size_t position = field.empty() ? next_position++ : 0;
  const char* parsed = std::from_chars(field.begin(), field.end(), position).ptr;
  if (parsed != field.end() || position >= call.positional().size()) {
    fail("format() has no value for '{{{}}}', or does not support it", field);
  }
  return call.arguments[position];
}

}  // namespace

Text format_with_percents(Arena& arena, Text pattern, std::span<const Value> values) {
  Writer out(arena);
  for (size_t at = 0; (at = pattern.bytes().find('%')) != std::string_view::npos;) {
    out.add(pattern.slice(0, at));
    const std::string_view directive = pattern.bytes().substr(at, 2);
    if (directive == "%%") {
      out.add(pattern.slice(at, at + 1));
    } else {
      if (directive != "%s" && directive != "%d") fail("the format '{}' is not supported", directive);
      if (values.empty()) fail("there are too few values for the format");
      print(out, directive == "%d" ? Value(values[0].integer()) : values[0]);
      values = values.subspan(1);
    }
    pattern = pattern.from(at + 2);
  }
  if (!values.empty()) fail("there are too many values for the format");
  return out.add(pattern).finish();
}

Value format_with_braces(const Call& call) {
  Writer out(call.arena);
  Text rest = call.scan_text();
  size_t next_position = 0;
  for (size_t at = 0; (at = rest.bytes().find_first_of("{}")) != std::string_view::npos;) {
    out.add(rest.slice(0, at));
    rest = rest.from(at);
    if (rest.bytes().starts_with("{{") || rest.bytes().starts_with("}}")) {
      out.add(rest.slice(0, 1));
      rest = rest.from(2);
      continue;
    }
    const size_t close = rest.bytes().find('}');
    if (close == 0 || close == std::string_view::npos) fail("format() finds a brace without its partner");
    print(out, field_value(call, rest.slice(1, close).bytes(), next_position));
    rest = rest.from(close + 1);
  }
  return out.add(rest).finish();
}

}  // namespace stoker::jinja
