#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace stoker::tokenizing {

constexpr std::string_view kReplacementCharacter = "\uFFFD";

constexpr bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

// Appends `bytes` to `text`, with U+FFFD for each maximal part that forms no character, as Unicode
// recommends. Returns the end of `bytes`, not appended, if more bytes could still make a character of it.
std::string_view append_characters(std::string_view bytes, std::string& text);

// `text` is valid UTF-8. Takes n log n time, also for endless runs of combining marks.
std::string to_nfc(std::string_view text);

// Both go by Unicode's White_Space property.
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

}  // namespace stoker::tokenizing
