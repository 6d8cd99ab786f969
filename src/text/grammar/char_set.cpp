#include "text/grammar/char_set.h"

#include <algorithm>
#include <array>
#include <utility>

#include <utf8proc.h>

#include "base/error.h"

namespace stoker::grammar {
namespace {

// Splits the range until its ends have one length and each byte runs free of the others.
void append_utf8_forms(char32_t first, char32_t last, std::vector<Utf8Form>& forms) {
  const auto split_after = [&](char32_t middle) {
    append_utf8_forms(first, middle, forms);
    append_utf8_forms(middle + 1, last, forms);
  };
  for (const char32_t longest : {0x7F, 0x7FF, 0xFFFF}) {
    if (first <= longest && longest < last) return split_after(longest);
  }
  std::array<uint8_t, 4> low{};
  std::array<uint8_t, 4> high{};
  const auto length = utf8proc_encode_char(static_cast<int32_t>(first), low.data());
  utf8proc_encode_char(static_cast<int32_t>(last), high.data());
  for (int trailing = 1; trailing < length; ++trailing) {
    const char32_t bits = (1U << 6 * trailing) - 1;
    if ((first | bits) == (last | bits)) break;
    if ((first & bits) != 0) return split_after(first | bits);
    if ((last & bits) != bits) return split_after((last & ~bits) - 1);
  }
  Utf8Form& form = forms.emplace_back();
  for (int at = 0; at < length; ++at) form.push_back({low[at], high[at]});
}

}  // namespace

CharSet::CharSet(std::vector<CharRange> ranges) {
  std::ranges::sort(ranges);
  for (const CharRange& range : ranges) {
    if (range.first > range.last) continue;
    if (ranges_.empty() || range.first > ranges_.back().last + 1) ranges_.push_back(range);
    ranges_.back().last = std::max(ranges_.back().last, range.last);
  }
}

bool CharSet::contains(char32_t character) const {
  const auto range = std::ranges::lower_bound(ranges_, character, {}, &CharRange::last);
  return range != ranges_.end() && range->first <= character;
}

CharSet CharSet::operator~() const {
  CharSet gaps;
  char32_t next = 0;
  for (const auto& [first, last] : ranges_) {
    if (first > next) gaps.ranges_.push_back({next, first - 1});
    next = last + 1;
  }
  if (next <= kLastCodePoint) gaps.ranges_.push_back({next, kLastCodePoint});
  return gaps;
}

CharSet CharSet::operator|(const CharSet& other) const {
  std::vector<CharRange> both = ranges_;
  both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
  return CharSet(std::move(both));
}

std::vector<Utf8Form> utf8_forms(const CharSet& characters) {
  std::vector<Utf8Form> forms;
  for (const auto& [first, last] : characters.ranges()) append_utf8_forms(first, last, forms);
  return forms;
}

std::u32string code_points(std::string_view text) {
  std::u32string out;
  while (!text.empty()) {
    int32_t character = 0;
    const auto length =
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &character);
    if (length < 0) fail("a string is not valid UTF-8");
    out += static_cast<char32_t>(character);
    text.remove_prefix(length);
  }
  return out;
}

}  // namespace stoker::grammar
