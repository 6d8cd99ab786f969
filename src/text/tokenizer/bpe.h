#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <boost/unordered/unordered_flat_map.hpp>

#include "text/tokenizer/definition.h"

namespace stoker::tokenizing {

// Byte-pair encoding of words. No merge forms a control token. Any thread may use it.
class Bpe {
 public:
  // Borrows the definition's tokens. Throws Error for a merge of tokens that do not exist.
  explicit Bpe(const Definition& definition);

  // Appends the tokens of each word, which is valid UTF-8.
  void encode(std::span<const std::string_view> words, std::vector<TokenId>& out) const;

 private:
  static constexpr TokenId kNone = -1;

  struct Rule {
    uint32_t rank;  // The lowest goes first.
    TokenId result;
  };

  // Most words are a token, and most tokens are what their own bytes merge into. Finding out which would
  // slow down loading, so it is noted on first sight.
  enum class Shortcut : uint8_t { kUntried, kValid, kInvalid };

  class WordMerger;

  static uint64_t pair_key(TokenId left, TokenId right) { return static_cast<uint64_t>(left) << 32 | right; }

  TokenId find(std::string_view bytes) const;
  void add_listed_rules(std::span<const Merge> merges);
  void add_scored_rules(std::span<const float> scores);
  void append_smallest_tokens(std::string_view word, std::vector<TokenId>& out) const;

  std::span<const Token> tokens_;
  bool sentencepiece_;
  TokenId unknown_;
  bool fuse_unknown_;
  boost::unordered_flat_map<std::string_view, TokenId, std::hash<std::string_view>> ids_;
  boost::unordered_flat_map<uint64_t, Rule> rules_;
  std::array<TokenId, 256> one_byte_tokens_{};
  std::array<TokenId, 256> fallback_tokens_{};
  mutable std::vector<std::atomic<Shortcut>> shortcuts_;  // By id.
};

}  // namespace stoker::tokenizing
