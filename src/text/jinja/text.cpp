#include "text/jinja/text.h"

#include <algorithm>
#include <array>
#include <cstring>

#include <utf8proc.h>

namespace stoker::jinja {
namespace {

constexpr Character kStrayByte{0xFFFD, 1};

bool continues_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

}  // namespace

const MarkedText Text::kAllFromRequest;

template <typename Visit>
void Text::for_each_marked_range(Visit visit) const {
  if (whole_ == nullptr || empty()) return;
  if (whole_ == &kAllFromRequest) return visit(0, size());

  const size_t begin = bytes_.data() - whole_->text.data();
  const size_t end = begin + size();
  const auto& ranges = whole_->from_request;
  auto range = std::ranges::upper_bound(ranges, begin, {}, &ByteRange::end);
  for (; range != ranges.end() && range->begin < end; ++range) {
    visit(std::max(range->begin, begin) - begin, std::min(range->end, end) - begin);
  }
}

Text Text::respelled(std::string_view spelling) const {
  bool marked = false;
  for_each_marked_range([&](size_t, size_t) { marked = true; });
  return marked ? from_request(spelling) : Text(spelling);
}

void Text::append_to(MarkedText& out) const {
  const size_t offset = out.text.size();
  for_each_marked_range([&](size_t begin, size_t end) {
    if (!out.from_request.empty() && out.from_request.back().end == offset + begin) {
      out.from_request.back().end = offset + end;
    } else {
      out.from_request.push_back({offset + begin, offset + end});
    }
  });
  out.text += bytes_;
}

Character character_at(std::string_view bytes, size_t position) {
  const auto* start = reinterpret_cast<const uint8_t*>(bytes.data() + position);
  if (*start < 0x80) return {*start, 1};
  int32_t code = 0;
  const auto size = utf8proc_iterate(start, bytes.size() - position, &code);
  return size > 0 ? Character{code, static_cast<size_t>(size)} : kStrayByte;
}

Character character_before(std::string_view bytes, size_t position) {
  size_t start = position - 1;
  while (start > 0 && position - start < 4 && continues_character(bytes[start])) --start;
  const Character character = character_at(bytes, start);
  return start + character.size == position ? character : kStrayByte;
}

std::string encode_character(int32_t code) {
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
}

size_t count_characters(std::string_view bytes) {
  return bytes.size() - std::ranges::count_if(bytes, continues_character);
}

size_t offset_of_character(std::string_view bytes, int64_t index) {
  size_t offset = index < 0 ? bytes.size() : 0;
  for (; index < 0 && offset > 0; ++index) offset -= character_before(bytes, offset).size;
  for (; index > 0 && offset < bytes.size(); --index) offset += character_at(bytes, offset).size;
  return offset;
}

size_t find_bytes(std::string_view haystack, std::string_view needle, size_t from) {
  if (from > haystack.size() || needle.size() > haystack.size() - from) return std::string_view::npos;
  if (needle.empty()) return from;
  const void* found = memmem(haystack.data() + from, haystack.size() - from, needle.data(), needle.size());
  return found ? static_cast<const char*>(found) - haystack.data() : std::string_view::npos;
}

bool is_space(int32_t code) {
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
  return code == 0x85 || code == 0x2028 || code == 0x2029 || utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

size_t skip_space(std::string_view bytes, size_t position) {
  while (position < bytes.size()) {
    const Character character = character_at(bytes, position);
    if (!is_space(character.code)) break;
    position += character.size;
  }
  return position;
}

size_t skip_space_backwards(std::string_view bytes, size_t position) {
  while (position > 0) {
    const Character character = character_before(bytes, position);
    if (!is_space(character.code)) break;
    position -= character.size;
  }
  return position;
}

Text strip_space(Text text) {
  text = text.from(skip_space(text.bytes(), 0));
  return text.slice(0, skip_space_backwards(text.bytes(), text.size()));
}

}  // namespace stoker::jinja
