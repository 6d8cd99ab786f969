#pragma once

#include <span>
#include <string>

#include "base/ids.h"

namespace stoker {

class Tokenizer;

struct DecodeOptions {
  bool keep_control_tokens = false;
  // The tokens go on from earlier text, as a completion does from its prompt, so a space at their start is
  // real and not the one that SentencePiece puts before a text.
  bool continues_text = false;
};

// Turns a stream of tokens into valid UTF-8. A character split over tokens arrives whole; bytes that form no
// character become U+FFFD. One per stream; the tokenizer must outlive it.
class Detokenizer {
 public:
  explicit Detokenizer(const Tokenizer& tokenizer, DecodeOptions options = {});

  // The text that this token completes, which may be none.
  std::string push(TokenId token);

  // U+FFFD if the stream ends inside a character, else nothing.
  std::string finish();

 private:
  const Tokenizer* tokenizer_;
  bool keep_control_tokens_;
  bool drop_next_space_;
  std::string unfinished_;  // The first bytes of a character.
};

std::string decode(const Tokenizer& tokenizer, std::span<const TokenId> tokens, DecodeOptions options = {});

}  // namespace stoker
