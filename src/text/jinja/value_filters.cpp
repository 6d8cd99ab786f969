// Jinja's filters on one string or number, with the `tojson` of transformers.

#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/format.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace stoker::jinja {
namespace {

Value call_string_method(const Call& call, std::string_view name, Text self) {
  return string_methods().at(name)({call.arena, self});
}

// A number of spaces, or the text itself.
Text as_indentation(Arena& arena, const Value& width) {
  return width.is_string() ? width.text() : find_operator("*")(arena, " ", width.integer()).text();
}

Value json_filter(const Call& call) {
  JsonStyle style{.ensure_ascii = call.get(0, "ensure_ascii", false).is_truthy(),
                  .sort_keys = call.get(3, "sort_keys", false).is_truthy()};
  if (const Value indent = call.get(1, "indent", None()); !indent.is_none()) {
    style.indent = as_indentation(call.arena, indent);
    style.item_separator = ",";
  }
  if (const Value separators = call.get(2, "separators", None()); !separators.is_none()) {
    style.item_separator = get_item(call.arena, separators, 0).text();
    style.key_separator = get_item(call.arena, separators, 1).text();
  }
  return to_json(call.arena, call.self, style);
}

Value default_filter(const Call& call) {
  const bool replaces_falsy = call.get(1, "boolean", false).is_truthy();
  const bool is_missing = replaces_falsy ? !call.self.is_truthy() : call.self.is_undefined();
  return is_missing ? call.get(0, "default_value", "") : call.self;
}

Value indent_filter(const Call& call) {
  const Text indentation = as_indentation(call.arena, call.get(0, "width", 4));
  const bool indents_blank = call.get(2, "blank", false).is_truthy();
  const Value lines = call_string_method(call, "splitlines", call.arena.join_strings(call.self, "\n").text());
  Writer out(call.arena);
  if (call.get(1, "first", false).is_truthy()) out.add(indentation);
  out.add(lines.list().items().front().text());
  for (const Value& line : lines.list().items().subspan(1)) {
    out.add("\n").add(line.is_truthy() || indents_blank ? indentation : "").add(line.text());
  }
  return out.finish();
}

// Unlike `str.title`, this leaves the "t" of "don't" alone.
Value title_filter(const Call& call) {
  const Text text = call.scan_text();
  Writer out(call.arena);
  size_t word = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [code, size] = character_at(text.bytes(), at);
    const bool ends_word =
        is_space(code) || std::string_view("-({[<").find(text.bytes()[at]) != std::string_view::npos;
    at += size;
    if (ends_word || at == text.size()) {
      out.add(call_string_method(call, "capitalize", text.slice(std::exchange(word, at), at)).text());
    }
  }
  return out.finish();
}

Value replace_filter(const Call& call) {
  const Value arguments[] = {to_string(call.arena, call.get(0, "old")),
                             to_string(call.arena, call.get(1, "new")), call.get(2, "count", None())};
  return string_methods().at("replace")({call.arena, call.self, arguments});
}

template <typename Number>
std::optional<Number> read_number(const Call& call) {
  if (call.self.is_undefined()) call.self.refuse("a number");
  if (!call.self.is_string()) return std::nullopt;
  std::string_view digits = strip_space(call.scan_text()).bytes();
  if (digits.starts_with('+')) digits.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  return error == std::errc() && end == digits.end() ? std::optional(number) : std::nullopt;
}

std::optional<double> as_float(const Call& call) {
  return call.self.is_number() ? call.self.number() : read_number<double>(call);
}

Value float_filter(const Call& call) {
  const std::optional<double> number = as_float(call);
  return number ? *number : call.get(0, "default", 0.0);
}

Value int_filter(const Call& call) {
  if (call.self.is_integral()) return call.self.integer();
  if (const std::optional<int64_t> exact = read_number<int64_t>(call)) return *exact;
  const std::optional<double> number = as_float(call);
  if (!number || !std::isfinite(*number)) return call.get(0, "default", 0);
  if (std::abs(*number) >= 0x1p63) fail("an integer does not fit in 64 bits");
  return static_cast<int64_t>(*number);
}

Value abs_filter(const Call& call) {
  return call.self.number() < 0 ? subtract(call.arena, 0, call.self) : add(call.arena, 0, call.self);
}

Value round_filter(const Call& call) {
  const double scale = std::pow(10.0, call.get(0, "precision", 0).number());
  const double scaled = call.self.number() * scale;
  const std::string_view method = call.get(1, "method", "common").text().bytes();
  if (method == "ceil") return (std::ceil(scaled) + 0.0) / scale;
  if (method == "floor") return std::floor(scaled) / scale;
  return call.self.is_integral() ? Value(call.self.integer()) : Value(std::nearbyint(scaled) / scale);
}

}  // namespace

const Builtins& value_filters() {
  using C = const Call&;
  const auto escape = [](C call) -> Value { return escape_html(call.arena, call.self); };
  static const Builtins kFilters = {
      {"tojson", json_filter},
      {"default", default_filter},
      {"d", default_filter},
      {"string", [](C call) { return to_string(call.arena, call.self); }},
      {"safe", [](C call) -> Value { return Markup{to_string(call.arena, call.self).text()}; }},
      {"escape", escape},
      {"e", escape},
      {"trim", string_methods().at("strip")},
      {"upper", string_methods().at("upper")},
      {"lower", string_methods().at("lower")},
      {"capitalize", string_methods().at("capitalize")},
      {"title", title_filter},
      {"replace", replace_filter},
      {"indent", indent_filter},
      {"format",
       [](C call) -> Value { return format_with_percents(call.arena, call.scan_text(), call.arguments); }},
      {"int", int_filter},
      {"float", float_filter},
      {"abs", abs_filter},
      {"round", round_filter},
  };
  return kFilters;
}

}  // namespace stoker::jinja
