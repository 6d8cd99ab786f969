#include "text/tokenizer/utf8.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include <utf8proc.h>

#include "base/error.h"

namespace stoker::tokenizing {
namespace {

struct CharacterStart {
  size_t valid_bytes;   // At least 1, so that a stray byte is stepped over.
  size_t needed_bytes;  // 0 for a byte that starts no character.
};

CharacterStart scan_wide_character(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0xC2 || lead > 0xF4) return {1, 0};
  const size_t needed = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte rules out overlong forms, surrogates and values past U+10FFFF.
  const uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (bytes.size() < 2 || static_cast<uint8_t>(bytes[1]) < low || static_cast<uint8_t>(bytes[1]) > high) {
    return {1, needed};
  }
  size_t valid = 2;
  while (valid < std::min(needed, bytes.size()) && is_continuation_byte(bytes[valid])) ++valid;
  return {valid, needed};
}

// Negative for bytes that are no character.
utf8proc_ssize_t read_code_point(std::string_view text, utf8proc_int32_t& code_point) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code_point);
}

size_t leading_space_bytes(std::string_view text) {
  utf8proc_int32_t code_point = 0;
  const auto length = read_code_point(text, code_point);
  if (length <= 0) return 0;
  const auto category = utf8proc_category(code_point);
  const bool is_space = (code_point >= '\t' && code_point <= '\r') || code_point == 0x85 ||
                        category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
                        category == UTF8PROC_CATEGORY_ZP;
  return is_space ? length : 0;
}

int combining_class(utf8proc_int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

// utf8proc_NFC orders combining marks in quadratic time, so its steps are called one by one.
void append_nfc(std::string_view text, std::vector<utf8proc_int32_t>& code_points, std::string& out) {
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  code_points.clear();
  while (!text.empty()) {
    utf8proc_int32_t code_point = 0;
    text.remove_prefix(read_code_point(text, code_point));
    std::array<utf8proc_int32_t, 4> parts{};  // The longest canonical decomposition.
    const auto count = utf8proc_decompose_char(code_point, parts.data(), parts.size(), kOptions, nullptr);
    STOKER_CHECK(count > 0 && count <= std::ssize(parts));
    code_points.insert(code_points.end(), parts.begin(), parts.begin() + count);
  }
  for (auto marks = code_points.begin(); marks != code_points.end();) {
    const auto starter = std::ranges::find(marks, code_points.end(), 0, combining_class);
    if (starter - marks > 1) std::ranges::stable_sort(marks, starter, {}, combining_class);
    marks = starter == code_points.end() ? starter : starter + 1;
  }
  code_points.push_back(0);  // utf8proc_reencode works in place and writes a terminator.
  const auto bytes = utf8proc_reencode(code_points.data(), std::ssize(code_points) - 1, kOptions);
  out.append(reinterpret_cast<const char*>(code_points.data()), bytes);
}

bool is_ascii_byte(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

}  // namespace

std::string_view append_characters(std::string_view bytes, std::string& text) {
  size_t valid = 0;
  while (valid < bytes.size()) {
    if (is_ascii_byte(bytes[valid])) {
      ++valid;
      continue;
    }
    const auto [found, needed] = scan_wide_character(bytes.substr(valid));
    if (found == needed) {
      valid += found;
      continue;
    }
    text += bytes.substr(0, valid);
    if (needed != 0 && valid + found == bytes.size()) return bytes.substr(valid);
    text += kReplacementCharacter;
    bytes.remove_prefix(valid + found);
    valid = 0;
  }
  text += bytes;
  return {};
}

std::string to_nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  std::vector<utf8proc_int32_t> code_points;
  // ASCII is left alone, but for a letter that the marks after it may join.
  for (auto at = text.begin(); at != text.end();) {
    const auto wide = std::find_if_not(at, text.end(), is_ascii_byte);
    const auto begin = wide == at ? wide : wide - 1;
    const auto end = std::find_if(wide, text.end(), is_ascii_byte);
    out.append(at, begin);
    append_nfc({begin, end}, code_points, out);
    at = end;
  }
  return out;
}

std::string_view without_leading_space(std::string_view text) {
  while (const size_t length = leading_space_bytes(text)) text.remove_prefix(length);
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty()) {
    size_t last = text.size() - 1;
    while (last > 0 && is_continuation_byte(text[last])) --last;
    if (last + leading_space_bytes(text.substr(last)) != text.size()) break;
    text = text.substr(0, last);
  }
  return text;
}

}  // namespace stoker::tokenizing
