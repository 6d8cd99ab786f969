#pragma once

#include <concepts>
#include <span>
#include <string>
#include <string_view>

#include "base/ids.h"

namespace stoker::api {

// Appends JSON to a string, without building a tree first: this runs for every streamed token.
// The caller keeps to JSON's grammar; the writer sets the commas.
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(out) {}

  JsonWriter& begin_object() { return open('{'); }
  JsonWriter& end_object() { return close('}'); }
  JsonWriter& begin_list() { return open('['); }
  JsonWriter& end_list() { return close(']'); }
  JsonWriter& key(std::string_view name);
  JsonWriter& raw(std::string_view json);

  JsonWriter& value(std::string_view text);  // Bytes that are not UTF-8 become U+FFFD.
  JsonWriter& value(const char* text) {
    return text != nullptr ? value(std::string_view(text)) : raw("null");
  }
  JsonWriter& value(std::nullptr_t) { return raw("null"); }
  JsonWriter& value(bool truth) { return raw(truth ? "true" : "false"); }
  JsonWriter& value(float number);  // Which must be finite.
  JsonWriter& value(std::integral auto number) { return raw(std::to_string(number)); }
  JsonWriter& value(std::span<const TokenId> tokens);

  template <typename T>
  JsonWriter& field(std::string_view name, const T& content) {
    return key(name).value(content);
  }

 private:
  JsonWriter& open(char bracket);
  JsonWriter& close(char bracket);

  std::string& out_;
  bool needs_comma_ = false;
};

// Appends a server-sent event whose data is the object that `write_fields` fills. The name may be empty.
void write_event(std::string& out, std::string_view name, std::invocable<JsonWriter&> auto write_fields) {
  if (!name.empty()) out.append("event: ").append(name).append("\n");
  out += "data: ";
  JsonWriter json(out);
  write_fields(json.begin_object());
  json.end_object();
  out += "\n\n";
}

// The text of the object that `write_fields` fills.
std::string json_object(std::invocable<JsonWriter&> auto write_fields) {
  std::string out;
  JsonWriter json(out);
  write_fields(json.begin_object());
  json.end_object();
  return out;
}

}  // namespace stoker::api
