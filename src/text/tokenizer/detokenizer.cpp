#include "text/tokenizer/detokenizer.h"

#include <utility>

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/utf8.h"

namespace stoker {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, DecodeOptions options)
    : tokenizer_(&tokenizer),
      keep_control_tokens_(options.keep_control_tokens),
      drop_next_space_(tokenizer.adds_leading_space() && !options.continues_text) {}

std::string Detokenizer::push(TokenId token) {
  std::string_view bytes = tokenizer_->bytes(token);
  if (bytes.empty() || (!keep_control_tokens_ && tokenizer_->is_control(token))) return {};
  if (std::exchange(drop_next_space_, false) && bytes.front() == ' ') bytes.remove_prefix(1);

  std::string text;
  unfinished_ += bytes;
  unfinished_.erase(0, unfinished_.size() - tokenizing::append_characters(unfinished_, text).size());
  return text;
}

std::string Detokenizer::finish() {
  return std::string(std::exchange(unfinished_, {}).empty() ? "" : tokenizing::kReplacementCharacter);
}

std::string decode(const Tokenizer& tokenizer, std::span<const TokenId> tokens, DecodeOptions options) {
  Detokenizer detokenizer(tokenizer, options);
  std::string text;
  for (const TokenId token : tokens) text += detokenizer.push(token);
  text += detokenizer.finish();
  return text;
}

}  // namespace stoker
