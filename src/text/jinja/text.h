#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/marked_text.h"

namespace stoker::jinja {

// A view of UTF-8 bytes that knows which of them came from the request. Positions are in bytes.
class Text {
 public:
  Text() = default;
  Text(std::string_view own_bytes) : bytes_(own_bytes) {}
  Text(const char* own_bytes) : bytes_(own_bytes) {}
  explicit Text(const MarkedText& whole) : bytes_(whole.text), whole_(&whole) {}
  static Text from_request(std::string_view bytes) { return {bytes, &kAllFromRequest}; }

  std::string_view bytes() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }

  Text slice(size_t begin, size_t end) const { return {bytes_.substr(begin, end - begin), whole_}; }
  Text from(size_t begin) const { return slice(begin, size()); }

  // Other bytes that stand for this text, such as its escape. They inherit its origin.
  Text respelled(std::string_view spelling) const;

  void append_to(MarkedText& out) const;

 private:
  Text(std::string_view bytes, const MarkedText* whole) : bytes_(bytes), whole_(whole) {}

  template <typename Visit>
  void for_each_marked_range(Visit visit) const;

  static const MarkedText kAllFromRequest;  // Only its address matters.

  std::string_view bytes_;
  const MarkedText* whole_ = nullptr;  // Null where the template wrote every byte.
};

struct Character {
  int32_t code;
  size_t size;
};

// A byte that is not part of a UTF-8 sequence counts as one U+FFFD.
Character character_at(std::string_view bytes, size_t position);
Character character_before(std::string_view bytes, size_t position);
std::string encode_character(int32_t code);
size_t count_characters(std::string_view bytes);

// Where Python's `text[index:]` starts. Walks from the end that `index` counts from.
size_t offset_of_character(std::string_view bytes, int64_t index);

// Unlike std::string_view::find, linear for any needle.
size_t find_bytes(std::string_view haystack, std::string_view needle, size_t from = 0);

// Python's idea of white space.
bool is_space(int32_t code);
size_t skip_space(std::string_view bytes, size_t position);
size_t skip_space_backwards(std::string_view bytes, size_t position);
Text strip_space(Text text);

}  // namespace stoker::jinja
