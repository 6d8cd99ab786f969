#pragma once

#include <compare>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace stoker::grammar {

constexpr char32_t kLastCodePoint = 0x10FFFF;

struct CharRange {
  char32_t first;
  char32_t last;

  auto operator<=>(const CharRange&) const = default;
};

// A set of code points.
class CharSet {
 public:
  CharSet() = default;
  CharSet(std::initializer_list<CharRange> ranges) : CharSet(std::vector(ranges)) {}
  explicit CharSet(std::vector<CharRange> ranges);  // In any order.

  static CharSet of(char32_t character) { return {{character, character}}; }
  static CharSet all_characters() { return {{0, 0xD7FF}, {0xE000, kLastCodePoint}}; }  // No surrogates.
  static CharSet unescaped_in_json() {
    return all_characters() & ~CharSet{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  }

  bool contains(char32_t character) const;
  std::span<const CharRange> ranges() const { return ranges_; }  // In order, none touching the next.

  CharSet operator~() const;
  CharSet operator|(const CharSet& other) const;
  CharSet operator&(const CharSet& other) const { return ~(~*this | ~other); }
  auto operator<=>(const CharSet&) const = default;

 private:
  std::vector<CharRange> ranges_;
};

// All byte strings that have each byte within its range.
using Utf8Form = std::vector<CharRange>;

// Forms that between them hold the UTF-8 of each character, and nothing else. `characters` has no surrogates.
std::vector<Utf8Form> utf8_forms(const CharSet& characters);

std::u32string code_points(std::string_view text);  // Throws Error if it is not UTF-8.

}  // namespace stoker::grammar
