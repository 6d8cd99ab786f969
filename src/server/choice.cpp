#include "server/choice.h"

#include <algorithm>
#include <iterator>

#include "server/api_error.h"

namespace stoker::api {
namespace {

int count_characters(std::string_view utf8) {
  return static_cast<int>(std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; }));
}

}  // namespace

void ChoiceDelta::append(ChoiceDelta later) {
  text += later.text;
  std::ranges::move(later.tokens, std::back_inserter(tokens));
  ending = later.ending;
  stop_string = std::move(later.stop_string);
}

ChoiceDecoder::ChoiceDecoder(const Job& job, int choice, const Tokenizer& tokenizer)
    : job_(job),
      prompt_(job.prompt_of(choice)),
      tokenizer_(tokenizer),
      prompt_text_(tokenizer, {.keep_control_tokens = true}),
      reply_text_(tokenizer, job.decoding),
      stops_(job.stop_strings) {}

ChoiceDelta ChoiceDecoder::decode(GenerationEvent event) {
  using enum FinishReason;
  if (event.finish == kError) throw ApiError(500, event.error);
  if (event.finish == kShutdown || event.finish == kCancelled) {
    throw ApiError(503, "The server stopped before the reply was complete.");
  }
  ChoiceDelta delta;
  if (job_.echo != Echo::kNone && echoed_ < prompt_.size())
    echo_prompt(std::move(event.prompt_scores), delta);
  if (event.token) add_token(std::move(*event.token), event.finish == kStopToken, delta);
  if (stops_.matched() != nullptr || event.finish) {
    finish(event.finish == kLength ? Ending::kLength : Ending::kEndOfText, delta);
  }
  return delta;
}

// Scored tokens are echoed as their scores come.
void ChoiceDecoder::echo_prompt(std::vector<ScoredToken> scores, ChoiceDelta& delta) {
  const size_t unscored = job_.settings.prompt_logprobs ? 1 : prompt_.size();
  while (echoed_ < unscored) echo_next({.token = prompt_[echoed_]}, delta);
  for (ScoredToken& score : scores) echo_next(std::move(score), delta);
  if (echoed_ == prompt_.size()) delta.text += prompt_text_.finish();
}

void ChoiceDecoder::echo_next(ScoredToken token, ChoiceDelta& delta) {
  const bool is_first = echoed_++ == 0;
  const bool is_framing = is_first && token.token == tokenizer_.bos() && job_.echo == Echo::kWithoutBos;
  const std::string text = is_framing ? "" : prompt_text_.push(token.token);
  if (job_.settings.prompt_logprobs) {
    delta.tokens.push_back({std::move(token), characters_, /*has_score=*/!is_first, /*is_echo=*/true});
  }
  characters_ += count_characters(text);
  delta.text += text;
}

void ChoiceDecoder::add_token(ScoredToken token, bool is_stop_token, ChoiceDelta& delta) {
  const std::string text = is_stop_token ? "" : reply_text_.push(token.token);
  delta.tokens.push_back({std::move(token), characters_});
  characters_ += count_characters(text);
  delta.text += stops_.push(text);
}

void ChoiceDecoder::finish(Ending ending, ChoiceDelta& delta) {
  delta.text += stops_.push(reply_text_.finish());
  if (const std::string* stop = stops_.matched()) {
    delta.ending = Ending::kStopString;
    delta.stop_string = *stop;
    return;
  }
  delta.text += stops_.finish();
  delta.ending = ending;
}

}  // namespace stoker::api
