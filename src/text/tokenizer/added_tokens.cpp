#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <utility>

#include "text/tokenizer/utf8.h"

namespace stoker::tokenizing {
namespace {

size_t bytes_taken_before(const AddedToken& token, std::string_view text) {
  if (!token.takes_space_before) return 0;
  const std::string_view space = text.substr(without_trailing_space(text).size());
  return space.size() - (token.spaces_are_marks ? space.rfind(' ') + 1 : 0);
}

size_t bytes_taken_after(const AddedToken& token, std::string_view text) {
  if (!token.takes_space_after) return 0;
  const std::string_view space = text.substr(0, text.size() - without_leading_space(text).size());
  return token.spaces_are_marks ? std::min(space.find(' '), space.size()) : space.size();
}

}  // namespace

AddedTokens::AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.spelling.empty(); });
  std::ranges::stable_sort(tokens_, {}, &AddedToken::spelling);
  const auto repeats = std::ranges::unique(tokens_, {}, &AddedToken::spelling);
  tokens_.erase(repeats.begin(), repeats.end());
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<uint8_t>(token.spelling[0]));
}

std::vector<AddedTokens::Part> AddedTokens::split(std::string_view text,
                                                  std::span<const ByteRange> plain) const {
  std::vector<Part> parts;
  size_t part_begin = 0;
  for (size_t at = tokens_.empty() ? text.size() : 0; at < text.size();) {
    if (!first_bytes_[static_cast<uint8_t>(text[at])]) {
      ++at;
      continue;
    }
    while (!plain.empty() && plain.front().end <= at) plain = plain.subspan(1);
    const size_t next_plain = plain.empty() ? text.size() : std::max(plain.front().begin, at);
    const AddedToken* token = longest_at_start(text.substr(at), next_plain - at);
    if (token == nullptr) {
      ++at;
      continue;
    }
    const std::string_view before = text.substr(part_begin, at - part_begin);
    parts.push_back({before.substr(0, before.size() - bytes_taken_before(*token, before)), token});
    at += token->spelling.size();
    at += bytes_taken_after(*token, text.substr(at));
    part_begin = at;
  }
  parts.push_back({text.substr(part_begin), nullptr});
  return parts;
}

const AddedToken* AddedTokens::longest_at_start(std::string_view text, size_t max_control_bytes) const {
  const AddedToken* longest = nullptr;
  // Longer than `depth`, and equal to the text up to there.
  std::span<const AddedToken> candidates = tokens_;
  for (size_t depth = 0; depth < text.size() && !candidates.empty(); ++depth) {
    const auto byte_of = [depth](const AddedToken& token) {
      return static_cast<uint8_t>(token.spelling[depth]);
    };
    candidates = std::ranges::equal_range(candidates, static_cast<uint8_t>(text[depth]), {}, byte_of);
    if (candidates.empty() || candidates.front().spelling.size() > depth + 1) continue;
    if (!candidates.front().control || depth < max_control_bytes) longest = &candidates.front();
    candidates = candidates.subspan(1);
  }
  return longest;
}

}  // namespace stoker::tokenizing
