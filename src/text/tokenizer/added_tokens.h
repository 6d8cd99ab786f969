#pragma once

#include <bitset>
#include <span>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer/definition.h"

namespace stoker::tokenizing {

// Finds added tokens in text: the leftmost first, and of those the longest.
class AddedTokens {
 public:
  struct Part {
    std::string_view text;    // May be empty.
    const AddedToken* token;  // Follows the text; null in the last part.
  };

  explicit AddedTokens(std::vector<AddedToken> tokens);

  // A control token that overlaps one of the ordered `plain` ranges stays text.
  std::vector<Part> split(std::string_view text, std::span<const ByteRange> plain = {}) const;

 private:
  const AddedToken* longest_at_start(std::string_view text, size_t max_control_bytes) const;

  std::vector<AddedToken> tokens_;  // Sorted by spelling.
  std::bitset<256> first_bytes_;
};

}  // namespace stoker::tokenizing
