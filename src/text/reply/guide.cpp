#include "text/reply/guide.h"

#include <algorithm>

#include "base/error.h"
#include "text/reply/strict_calls.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker {
namespace {

bool mentions(std::string_view marker, const std::vector<reply::Stretch>& stretches) {
  return std::ranges::any_of(stretches, [&](const reply::Stretch& stretch) {
    return stretch.kind == reply::Stretch::Kind::kThinking && stretch.text.find(marker) != std::string::npos;
  });
}

}  // namespace

bool ReplyLimits::is_free() const {
  const bool has_budget = thinking_budget && !syntax.rules().format.thinking.close.empty();
  return !grammar && !has_budget && !syntax.rules().strict_grammar;
}

int budget_within(int thinking_budget, int room) {
  constexpr int kLeastForAnswer = 4;  // The closing marker and its line breaks take three.
  constexpr int kMostForAnswer = 4096;
  return std::max(std::min(thinking_budget, room - std::clamp(room / 4, kLeastForAnswer, kMostForAnswer)), 0);
}

ReplyGuide::ReplyGuide(ReplyLimits limits, const Tokenizer& tokenizer, const GrammarVocabulary& vocabulary)
    : limits_(std::move(limits)),
      tokenizer_(tokenizer),
      vocabulary_(vocabulary),
      text_(tokenizer),
      splitter_(limits_.syntax.rules()),
      parser_(limits_.syntax) {
  if (limits_.grammar) matcher_.emplace(*limits_.grammar, vocabulary);
  if (limits_.thinking_budget) close_thinking_if_due();
}

void ReplyGuide::accept(TokenId token) {
  std::string text = text_.push(token);
  const std::string_view spelling = tokenizer_.bytes(token);
  const bool is_marker = tokenizer_.is_control(token) && limits_.syntax.is_marker(spelling);
  if (has_channels() || limits_.syntax.rules().strict_grammar) {
    std::vector<ReplyPiece> pieces;
    parser_.push(text, pieces);
    if (is_marker) parser_.push_hidden(spelling, pieces);
  }
  if (is_marker) text += spelling;
  const std::string_view close = limits_.syntax.rules().format.thinking.close;
  if (!has_channels() && mentions(close, splitter_.push(text)) && limits_.grammar) {
    // The grammar takes the first marker for the end of the thinking, so it gets to see a spoiled one.
    std::string spoiled(spelling);
    std::ranges::replace(spoiled, close.back(), ' ');
    matcher_->accept_text(spoiled);
  } else if (matcher_ && !matcher_->accept(token)) {
    if (limits_.grammar) fail("The model gave token {}, which the schema does not allow.", token);
    matcher_.reset();  // With ignore_eos, a strict call goes on after an end that `next_mask` has allowed.
  }
  if (limits_.thinking_budget) count_thinking(token);
  if (limits_.syntax.rules().strict_grammar) follow_strict_calls(text);
}

std::span<const uint32_t> ReplyGuide::next_mask() {
  if (is_free()) return {};
  mask_.assign(vocabulary_.mask_words(), 0);
  if (!closing_.empty()) {
    allow(next_closing_token());
    return mask_;
  }
  matcher_->fill_mask(mask_);
  // The grammar is still inside a string if the model has dropped </parameter>, which the parser mends.
  if (call_text_.ends_with("</function>\n</tool_call>")) {
    for (const TokenId token : tokenizer_.end_of_generation()) allow(token);
  }
  return mask_;
}

void ReplyGuide::count_thinking(TokenId token) {
  closing_.erase(0, tokenizer_.bytes(token).size());
  if (is_thinking()) ++thinking_tokens_;
  close_thinking_if_due();
}

void ReplyGuide::close_thinking_if_due() {
  constexpr int kMostBytesLeftOfCharacter = 3;
  const int excess = thinking_tokens_ - *limits_.thinking_budget;
  if (excess < 0 || !is_thinking() || !closing_.empty()) return;
  const bool is_inside_character = !Detokenizer(text_).finish().empty();
  if (is_inside_character && excess < kMostBytesLeftOfCharacter) return;
  closing_ = end_of_thinking();
  has_closed_thinking_ = true;
}

// With channels and tools, the model may choose between a call and an answer, but not begin to think again
// and again.
std::string ReplyGuide::end_of_thinking() const {
  const reply::Rules& rules = limits_.syntax.rules();
  const std::string_view close = rules.format.thinking.close;
  if (!has_channels()) return fmt::format("\n{}\n\n", close);
  const bool must_answer = rules.tools.empty() || has_closed_thinking_;
  return fmt::format("{}{}{}", close, reply::kNextMessage,
                     must_answer ? reply::header_of_answer(rules.format.calls) : "");
}

// The longest that fits. A marker that has a token of its own gets that one, as the model would write it.
TokenId ReplyGuide::next_closing_token() const {
  std::string_view text = closing_;
  std::string_view marker = limits_.syntax.rules().format.thinking.close;
  if (const size_t start = text.find('<'); has_channels() && start != std::string_view::npos)
    marker = text.substr(start, text.find('>', start) + 1 - start);
  if (const std::optional<TokenId> added = tokenizer_.find_added(marker)) {
    if (text.starts_with(marker)) return *added;
    text = text.substr(0, text.find(marker));
  }
  TokenId best = -1;
  for (TokenId token = 0; token < tokenizer_.size(); ++token) {
    const std::string_view bytes = tokenizer_.bytes(token);
    if (text.starts_with(bytes) && bytes.size() > tokenizer_.bytes(best).size()) best = token;
  }
  if (best < 0) fail("The model has no tokens that spell the end of its thinking.");
  return best;
}

void ReplyGuide::follow_strict_calls(std::string_view text) {
  if (matcher_) call_text_ += text;
  if (const std::optional<reply::OpenedCall> call = parser_.take_opened_call()) {
    call_text_ = call->rest;
    matcher_.emplace(*limits_.syntax.rules().strict_grammar, vocabulary_);
    // The token that ends the head may reach beyond it and break the schema. Then only the check is left.
    if (!matcher_->accept_text(reply::strict_selector(call->tool, call->head) + call->rest)) matcher_.reset();
  }
  if (matcher_ && (matcher_->is_complete() || !parser_.is_in_call())) matcher_.reset();
}

}  // namespace stoker
