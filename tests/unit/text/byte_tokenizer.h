#pragma once

#include <string>
#include <vector>

#include "text/tokenizer/definition.h"
#include "text/tokenizer/spelling.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker {

constexpr TokenId kEndToken = 256;   // "<|end|>"
constexpr TokenId kCallToken = 257;  // "[CALL]", a control token.

// Each byte is the token of that number. `pieces` follow the two above; no text encodes to them.
inline Tokenizer byte_tokenizer(const std::vector<std::string>& pieces = {}) {
  using namespace tokenizing;
  Definition definition{.eos = kEndToken};
  for (int byte = 0; byte < 256; ++byte) {
    definition.tokens.push_back({std::string(1, static_cast<char>(byte)), TokenKind::kNormal});
  }
  add_token(definition, {.spelling = "<|end|>", .id = kEndToken, .control = true});
  add_token(definition, {.spelling = "[CALL]", .id = kCallToken, .control = true});
  for (const std::string& piece : pieces) definition.tokens.push_back({piece, TokenKind::kNormal});
  return Tokenizer(std::move(definition));
}

}  // namespace stoker
