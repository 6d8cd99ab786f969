#include "server/json/writer.h"

#include <iterator>

#include <fmt/format.h>
#include <utf8proc.h>

namespace stoker::api {
namespace {

bool needs_no_escape(char byte) { return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\'; }

// Appends the first character of `text` and returns its length.
size_t append_special(std::string_view text, std::string& out) {
  utf8proc_int32_t character = 0;
  const auto length =
      utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), text.size(), &character);
  // Clients that split a stream with Python's splitlines() would cut an event at these.
  const bool breaks_line = character == 0x85 || character == 0x2028 || character == 0x2029;
  if (length < 0) {
    out += "\uFFFD";
  } else if (character == '"' || character == '\\') {
    out += {'\\', text[0]};
  } else if (character == '\n') {
    out += "\\n";
  } else if (character < ' ' || breaks_line) {
    fmt::format_to(std::back_inserter(out), "\\u{:04x}", character);
  } else {
    out += text.substr(0, length);
  }
  return length < 0 ? 1 : length;
}

}  // namespace

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  out_ += ':';
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::raw(std::string_view json) {
  if (needs_comma_) out_ += ',';
  out_ += json;
  needs_comma_ = true;
  return *this;
}

JsonWriter& JsonWriter::value(std::string_view text) {
  raw("\"");
  while (!text.empty()) {
    size_t plain = 0;
    while (plain < text.size() && needs_no_escape(text[plain])) ++plain;
    out_ += text.substr(0, plain);
    text.remove_prefix(plain);
    if (!text.empty()) text.remove_prefix(append_special(text, out_));
  }
  out_ += '"';
  return *this;
}

JsonWriter& JsonWriter::value(float number) { return raw(fmt::to_string(number)); }

JsonWriter& JsonWriter::value(std::span<const TokenId> tokens) {
  begin_list();
  for (const TokenId token : tokens) value(token);
  return end_list();
}

JsonWriter& JsonWriter::open(char bracket) {
  raw({&bracket, 1});
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::close(char bracket) {
  out_ += bracket;
  needs_comma_ = true;
  return *this;
}

}  // namespace stoker::api
