#include "generate/choice.h"

#include <algorithm>
#include <iterator>

#include "generate/request_error.h"

namespace stoker {
namespace {

int count_characters(std::string_view utf8) {
  return static_cast<int>(std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; }));
}

void add_content(std::string text, ChoiceDelta& delta) {
  if (!text.empty()) append_piece(delta.pieces, {ReplyPiece::Kind::kContent, std::move(text)});
}

}  // namespace

void ChoiceDelta::append(ChoiceDelta later) {
  for (ReplyPiece& piece : later.pieces) append_piece(pieces, std::move(piece));
  std::ranges::move(later.tokens, std::back_inserter(tokens));
  ending = later.ending;
  stop_string = std::move(later.stop_string);
}

std::string ChoiceDelta::text(ReplyPiece::Kind kind) const {
  std::string joined;
  for (const ReplyPiece& piece : pieces) {
    if (piece.kind == kind) joined += piece.text;
  }
  return joined;
}

ChoiceDecoder::ChoiceDecoder(const Job& job, int choice, const Tokenizer& tokenizer)
    : job_(job),
      prompt_(job.prompt_of(choice)),
      tokenizer_(tokenizer),
      prompt_text_(tokenizer, {.keep_control_tokens = true}),
      reply_text_(tokenizer, job.decoding),
      parser_(job.syntax, job.stop_strings) {}

ChoiceDelta ChoiceDecoder::decode(GenerationEvent event) {
  using enum FinishReason;
  if (event.finish == kError) throw RequestError(RequestError::Cause::kEngineFailed, event.error);
  if (event.finish == kShutdown || event.finish == kCancelled) {
    throw RequestError(RequestError::Cause::kUnavailable,
                       "The server stopped before the reply was complete.");
  }
  ChoiceDelta delta;
  if (job_.echo != Echo::kNone && echoed_ < prompt_.size())
    echo_prompt(std::move(event.prompt_scores), delta);
  if (event.token) add_token(std::move(*event.token), event.finish == kStopToken, delta);
  if (parser_.matched_stop() != nullptr || event.finish) {
    finish(event.finish == kLength ? Ending::kLength : Ending::kEndOfText, delta);
  }
  return delta;
}

// Scored tokens are echoed as their scores come.
void ChoiceDecoder::echo_prompt(std::vector<ScoredToken> scores, ChoiceDelta& delta) {
  const size_t unscored = job_.settings.prompt_logprobs ? 1 : prompt_.size();
  while (echoed_ < unscored) echo_next({.token = prompt_[echoed_]}, delta);
  for (ScoredToken& score : scores) echo_next(std::move(score), delta);
  if (echoed_ == prompt_.size()) add_content(prompt_text_.finish(), delta);
}

void ChoiceDecoder::echo_next(ScoredToken token, ChoiceDelta& delta) {
  const bool is_first = echoed_++ == 0;
  const bool is_framing = is_first && token.token == tokenizer_.bos() && job_.echo == Echo::kWithoutBos;
  const std::string text = is_framing ? "" : prompt_text_.push(token.token);
  if (job_.settings.prompt_logprobs) {
    delta.tokens.push_back({std::move(token), characters_, /*has_score=*/!is_first, /*is_echo=*/true});
  }
  characters_ += count_characters(text);
  add_content(text, delta);
}

void ChoiceDecoder::add_token(ScoredToken token, bool is_stop_token, ChoiceDelta& delta) {
  const TokenId id = token.token;
  delta.tokens.push_back({std::move(token), characters_});
  if (is_stop_token) return;
  parser_.pause_stop_strings(++reply_tokens_ <= job_.settings.min_tokens);
  const std::string text = reply_text_.push(id);
  characters_ += count_characters(text);
  // A marker goes to the parser as a token, even if the client wants to see control tokens.
  const std::string_view spelling = tokenizer_.bytes(id);
  const bool is_hidden =
      tokenizer_.is_control(id) && (!job_.decoding.keep_control_tokens || job_.syntax.is_marker(spelling));
  std::string_view shown = text;
  if (is_hidden && job_.decoding.keep_control_tokens && shown.ends_with(spelling))
    shown.remove_suffix(spelling.size());
  parser_.push(shown, delta.pieces);
  if (is_hidden) parser_.push_hidden(spelling, delta.pieces);
}

void ChoiceDecoder::finish(Ending ending, ChoiceDelta& delta) {
  parser_.push(reply_text_.finish(), delta.pieces);
  parser_.finish(delta.pieces,
                 ending == Ending::kLength ? ReplyParser::End::kCut : ReplyParser::End::kNatural);
  if (const std::string* stop = parser_.matched_stop()) {
    ending = Ending::kStopString;
    delta.stop_string = *stop;
  }
  delta.ending = ending != Ending::kLength && parser_.made_whole_calls() ? Ending::kToolCalls : ending;
}

}  // namespace stoker
