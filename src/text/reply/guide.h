#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/grammar/matcher.h"
#include "text/reply/parser.h"
#include "text/reply/thinking_splitter.h"
#include "text/tokenizer/detokenizer.h"

namespace stoker {

// What limits the tokens of a reply.
struct ReplyLimits {
  ReplySyntax syntax;                  // With the strict tools.
  std::optional<Grammar> grammar;      // For the whole reply.
  std::optional<int> thinking_budget;  // Tokens.

  bool is_free() const;
};

// The budget that leaves an answer its share of `room`, the most tokens that the reply can have.
int budget_within(int thinking_budget, int room);

// Follows one reply token by token, and says which tokens may come next. It closes the thinking when the
// budget is spent, and holds a strict tool's call to its schema from the moment that the call names the tool.
// Used by one thread at a time. The tokenizer and the vocabulary must outlive it.
class ReplyGuide {
 public:
  ReplyGuide(ReplyLimits limits, const Tokenizer& tokenizer, const GrammarVocabulary& vocabulary);

  // Throws Error for a token that the mask did not allow.
  void accept(TokenId token);

  // If so, any token may come next, and both other functions are quick.
  bool is_free() const { return !matcher_ && closing_.empty(); }

  // As GrammarMatcher fills it; empty if any token may come. Valid until the next call.
  std::span<const uint32_t> next_mask();

  // About the memory that it holds now, without the grammars, which replies share.
  size_t bytes() const { return (matcher_ ? matcher_->bytes() : 0) + std::span(mask_).size_bytes(); }

 private:
  bool has_channels() const { return limits_.syntax.rules().format.has_channels(); }
  bool is_thinking() const { return has_channels() ? parser_.is_thinking() : splitter_.is_thinking(); }
  void count_thinking(TokenId token);
  void close_thinking_if_due();
  void follow_strict_calls(std::string_view text);
  std::string end_of_thinking() const;
  TokenId next_closing_token() const;
  void allow(TokenId token) { mask_.at(token / 32) |= 1U << token % 32; }

  const ReplyLimits limits_;
  const Tokenizer& tokenizer_;
  const GrammarVocabulary& vocabulary_;
  Detokenizer text_;
  std::optional<GrammarMatcher> matcher_;  // For the whole reply, or for a strict call.
  std::vector<uint32_t> mask_;

  reply::ThinkingSplitter splitter_;
  int thinking_tokens_ = 0;
  std::string closing_;  // What is left to force of the thinking's end.
  bool has_closed_thinking_ = false;

  ReplyParser parser_;
  std::string call_text_;  // Of the strict call.
};

}  // namespace stoker
