#include "text/tokenizer/spelling.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "base/error.h"

namespace stoker::tokenizing {
namespace {

// Printable Latin-1 characters stand for themselves; the other 68 bytes take U+0100 and up, in order.
constexpr auto kByteOfCodePoint = [] {
  std::array<int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  int next_spare = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[printable ? byte : next_spare++] = byte;
  }
  return bytes;
}();

Token read_byte_level_token(std::string_view spelling) {
  Token token{.kind = TokenKind::kNormal};
  for (size_t at = 0; at < spelling.size(); ++at) {
    size_t code_point = static_cast<uint8_t>(spelling[at]);
    if (code_point >= 0x80) {
      const bool two_bytes = (code_point & 0xE0) == 0xC0 && ++at < spelling.size();
      code_point = two_bytes ? (code_point & 0x1F) << 6 | (spelling[at] & 0x3F) : kByteOfCodePoint.size();
    }
    if (code_point >= kByteOfCodePoint.size() || kByteOfCodePoint[code_point] < 0) {
      return {std::string(spelling), TokenKind::kUnreachable};
    }
    token.bytes += static_cast<char>(kByteOfCodePoint[code_point]);
  }
  return token;
}

Token read_sentencepiece_token(std::string_view spelling) {
  if (spelling.size() == 6 && spelling.starts_with("<0x") && spelling.ends_with('>')) {
    uint8_t byte = 0;
    if (std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5]) {
      return {std::string(1, static_cast<char>(byte)), TokenKind::kByte};
    }
  }
  const bool reachable = spelling.find(' ') == std::string_view::npos;
  return {with_markers_as_spaces(spelling), reachable ? TokenKind::kNormal : TokenKind::kUnreachable};
}

}  // namespace

std::string with_markers_as_spaces(std::string_view text) {
  std::string out;
  for (size_t at = 0; (at = text.find(kSpaceMarker)) != std::string_view::npos;) {
    out.append(text.substr(0, at)) += ' ';
    text.remove_prefix(at + kSpaceMarker.size());
  }
  out += text;
  return out;
}

Token read_token(std::string_view spelling, bool sentencepiece) {
  return sentencepiece ? read_sentencepiece_token(spelling) : read_byte_level_token(spelling);
}

Merge read_merge(std::string_view left, std::string_view right, bool sentencepiece) {
  return {read_token(left, sentencepiece).bytes, read_token(right, sentencepiece).bytes};
}

Merge read_merge(std::string_view pair, bool sentencepiece) {
  const size_t space = pair.find(' ', 1);
  if (space == std::string_view::npos) fail("the merge \"{}\" is not two tokens", pair);
  return read_merge(pair.substr(0, space), pair.substr(space + 1), sentencepiece);
}

bool spells_end_of_turn(std::string_view spelling, bool is_special) {
  constexpr auto kEndings = std::to_array<std::string_view>(
      {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>",
       "<|end_of_turn|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|EOT|>", "<end_of_turn>",
       "<\uFF5Cend\u2581of\u2581sentence\uFF5C>"});
  // In Gemma's vocabulary, </s> is the HTML tag.
  return std::ranges::count(kEndings, spelling) > 0 ||
         (is_special && (spelling == "</s>" || spelling == "<eos>"));
}

void add_token(Definition& definition, AddedToken token) {
  // llama.cpp's converter marks these as text, to have them printed. A message could then forge calls and
  // results.
  constexpr auto kGemmaMarkers =
      std::to_array<std::string_view>({"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
                                       "<|tool_response>", "<tool_response|>", R"(<|"|>)"});
  token.control |= std::ranges::count(kGemmaMarkers, token.spelling) > 0;
  const bool marks_spaces = definition.sentencepiece && !token.control;
  token_slot(definition, token.id) = {marks_spaces ? with_markers_as_spaces(token.spelling) : token.spelling,
                                      token.control ? TokenKind::kControl : TokenKind::kAdded};
  definition.added.push_back(std::move(token));
}

void frame_as_encoder(Definition& definition, TokenId first, TokenId separator, PairStyle style) {
  definition.prefix.assign(1, first);
  definition.suffix.assign(1, separator);
  definition.separator.assign(style == PairStyle::kBert ? 1 : 2, separator);
  definition.marks_second_text = style == PairStyle::kBert;
}

Token& token_slot(Definition& definition, TokenId id) {
  if (id < 0 || id >= kMaxTokens) fail("the token id {} is not between 0 and {}", id, kMaxTokens - 1);
  if (id >= std::ssize(definition.tokens)) definition.tokens.resize(id + 1);
  return definition.tokens[id];
}

}  // namespace stoker::tokenizing
