#include "text/jinja/print.h"

#include <algorithm>
#include <cmath>

#include <utf8proc.h>

#include "base/error.h"
#include "text/jinja/operators.h"

namespace stoker::jinja {
namespace {

// Copies `text`, putting `escape(code)` in place of each character for which `needs_escape(code)`.
void write_escaped(Writer& out, Text text, auto needs_escape, auto escape) {
  size_t copied = 0;
  for (size_t position = 0; position < text.size();) {
    const auto byte = static_cast<uint8_t>(text.bytes()[position]);
    const auto [code, size] = byte < 0x80 ? Character{byte, 1} : character_at(text.bytes(), position);
    if (needs_escape(code)) {
      const std::string spelling = escape(code);
      out.add(text.slice(copied, position)).add(text.slice(position, position + size).respelled(spelling));
      copied = position + size;
    }
    position += size;
  }
  out.add(text.from(copied));
}

bool is_printable(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string python_escape(int32_t code) {
  switch (code) {
    case '\n': return "\\n";
    case '\r': return "\\r";
    case '\t': return "\\t";
    case '\\': return "\\\\";
    case '\'': return "\\'";
    default: break;
  }
  if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
  return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string json_escape(int32_t code) {
  switch (code) {
    case '\n': return "\\n";
    case '\r': return "\\r";
    case '\t': return "\\t";
    case '\b': return "\\b";
    case '\f': return "\\f";
    case '\\': return "\\\\";
    case '"': return "\\\"";
    default: break;
  }
  if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
}

std::string spell_number(const Value& number) {
  if (number.is_integral()) return std::to_string(number.integer());
  if (const auto* huge = number.get_if<HugeInteger>()) return std::to_string(huge->value);
  std::string spelling = fmt::format("{}", number.number());
  if (spelling.find_first_not_of("-0123456789") == std::string::npos) spelling += ".0";
  return spelling;
}

void write_quoted(Writer& out, Text text) {
  const auto holds = [&](char byte) { return text.bytes().find(byte) != std::string_view::npos; };
  const char* quote = holds('\'') && !holds('"') ? "\"" : "'";
  const auto needs_escape = [&](int32_t code) {
    return code == *quote || code == '\\' || !is_printable(code);
  };
  write_escaped(out.add(quote), text, needs_escape, python_escape);
  out.add(quote);
}

void write_repr(Writer& out, const Value& value, int depth);

void write_list_repr(Writer& out, const List& list, int depth) {
  const bool is_tuple = list.kind == List::Kind::kTuple;
  out.add(is_tuple ? "(" : "[");
  Text separator;
  for (const Value& item : list.items()) write_repr(out.add(std::exchange(separator, ", ")), item, depth + 1);
  if (is_tuple && list.size == 1) out.add(",");
  out.add(is_tuple ? ")" : "]");
}

void write_dict_repr(Writer& out, const Dict& dict, int depth) {
  out.add("{");
  Text separator;
  for (const auto& [key, value] : dict.entries()) {
    write_repr(out.add(std::exchange(separator, ", ")), key, depth + 1);
    write_repr(out.add(": "), value, depth + 1);
  }
  out.add("}");
}

void write_repr(Writer& out, const Value& value, int depth) {
  check_data_depth(depth);
  switch (value.type()) {
    using enum Value::Type;
    case kUndefined: out.add("Undefined"); break;
    case kNone: out.add("None"); break;
    case kBool: out.add(value.is_truthy() ? "True" : "False"); break;
    case kInteger:
    case kFloat: out.add(Text(spell_number(value))); break;
    case kString: write_quoted(out, value.text()); break;
    case kList: write_list_repr(out, value.list(), depth); break;
    case kDict: write_dict_repr(out, value.dict(), depth); break;
    default: out.add("<").add(value.type_name()).add(">");
  }
}

class JsonWriter {
 public:
  JsonWriter(Writer& out, const JsonStyle& style) : out_(out), style_(style) {}

  void write(const Value& value, int depth) {
    check_data_depth(depth);
    switch (value.type()) {
      using enum Value::Type;
      case kNone: out_.add("null"); break;
      case kBool: out_.add(value.is_truthy() ? "true" : "false"); break;
      case kInteger:
      case kFloat: write_number(value); break;
      case kString: write_string(value.text()); break;
      case kList: write_list(value.list().items(), depth); break;
      case kDict: write_dict(value.dict().entries(), depth); break;
      default: value.refuse("a value that JSON can hold");
    }
  }

 private:
  void write_number(const Value& value) {
    if (std::isfinite(value.number())) {
      out_.add(Text(spell_number(value)));
    } else {
      out_.add(std::isnan(value.number()) ? "NaN" : value.number() > 0 ? "Infinity" : "-Infinity");
    }
  }

  void write_string(Text text) {
    const int32_t last_plain = style_.ensure_ascii ? '~' : 0x10FFFF;
    const auto needs_escape = [=](int32_t code) {
      return code < ' ' || code == '"' || code == '\\' || code > last_plain;
    };
    write_escaped(out_.add("\""), text, needs_escape, json_escape);
    out_.add("\"");
  }

  void write_list(std::span<const Value> items, int depth) {
    write_members("[", items, "]", depth, [&](const Value& item) { write(item, depth + 1); });
  }

  void write_dict(std::span<const Dict::Entry> entries, int depth) {
    std::vector<Dict::Entry> sorted;
    if (style_.sort_keys) {
      sorted.assign(entries.begin(), entries.end());
      const auto less = [&](const Value& a, const Value& b) { return order(out_.arena(), a, b) < 0; };
      std::ranges::stable_sort(sorted, less, &Dict::Entry::key);
      entries = sorted;
    }
    write_members("{", entries, "}", depth, [&](const Dict::Entry& entry) {
      write_string(entry.key.is_string() ? entry.key.text() : to_json(out_.arena(), entry.key, {}));
      out_.add(style_.key_separator);
      write(entry.value, depth + 1);
    });
  }

  void write_members(Text open, auto members, Text close, int depth, auto write_member) {
    out_.add(open);
    Text separator;
    for (const auto& member : members) {
      out_.add(std::exchange(separator, style_.item_separator));
      start_line(depth + 1);
      write_member(member);
    }
    if (!members.empty()) start_line(depth);
    out_.add(close);
  }

  void start_line(int depth) {
    if (!style_.indent) return;
    out_.add("\n");
    for (int level = 0; level < depth; ++level) out_.add(*style_.indent);
  }

  Writer& out_;
  const JsonStyle& style_;
};

std::string html_entity(int32_t code) {
  if (code == '&') return "&amp;";
  if (code == '<') return "&lt;";
  return code == '>' ? "&gt;" : fmt::format("&#{};", code);
}

}  // namespace

void print(Writer& out, const Value& value) {
  if (value.is_string()) {
    out.add_string(value);
  } else if (!value.is_undefined()) {
    write_repr(out, value, 0);
  }
}

Value to_string(Arena& arena, const Value& value) {
  if (value.is_string()) return value;
  Writer out(arena);
  print(out, value);
  return out.finish();
}

Text to_json(Arena& arena, const Value& value, const JsonStyle& style) {
  Writer out(arena);
  JsonWriter(out, style).write(value, 0);
  return out.finish();
}

Markup escape_html(Arena& arena, const Value& value) {
  if (const auto* markup = value.get_if<Markup>()) return *markup;
  const auto is_special = [](int32_t code) {
    return code == '&' || code == '<' || code == '>' || code == '"' || code == '\'';
  };
  Writer out(arena);
  write_escaped(out, to_string(arena, value).text(), is_special, html_entity);
  return {out.finish()};
}

}  // namespace stoker::jinja
