#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "text/marked_text.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/definition.h"
#include "text/tokenizer/spelling.h"
#include "text/tokenizer/subwords.h"
#include "text/tokenizer/utf8.h"
#include "text/tokenizer/word_pattern.h"

namespace stoker {
namespace tokenizing {
namespace {

Definition with_checked_ids(Definition definition) {
  std::vector<TokenId>& ends = definition.end_of_generation;
  // In Harmony, <|end|> ends only one of a reply's messages.
  if (std::ranges::count(definition.added, "<|return|>", &AddedToken::spelling) > 0) {
    for (const AddedToken& token : definition.added) {
      if (token.spelling == "<|end|>") std::erase(ends, token.id);
    }
  }
  if (definition.eos) ends.push_back(*definition.eos);
  std::ranges::sort(ends);
  ends.erase(std::ranges::unique(ends).begin(), ends.end());

  const auto check = [&](TokenId id) {
    if (id < 0 || id >= std::ssize(definition.tokens)) {
      fail("the special token {} is outside the vocabulary of {} tokens", id, definition.tokens.size());
    }
  };
  if (definition.tokens.empty()) fail("the vocabulary is empty");
  check(definition.bos.value_or(0));
  check(definition.unknown.value_or(0));
  for (const auto* ids : {&ends, &definition.prefix, &definition.suffix, &definition.separator})
    std::ranges::for_each(*ids, check);
  return definition;
}

std::string normalize(const Definition& definition, std::string_view bytes) {
  std::string text = definition.leading_space == LeadingSpace::kAlways ? " " : "";
  if (!append_characters(bytes, text).empty()) text += kReplacementCharacter;
  if (definition.nfc) text = to_nfc(text);
  if (definition.sentencepiece && definition.algorithm == Algorithm::kBpe)
    text = with_markers_as_spaces(text);
  return text;
}

// Control tokens are always sought in the text as it came, where the origin of each byte is known.
AddedTokens select_added_tokens(const Definition& definition, bool for_normalized_text) {
  std::vector<AddedToken> selected;
  for (const AddedToken& token : definition.added) {
    if ((token.matches_normalized_text && !token.control) != for_normalized_text) continue;
    selected.push_back(token);
    if (!for_normalized_text) continue;
    selected.back().spelling = normalize(definition, token.spelling);
    selected.back().spaces_are_marks = definition.normalizer_marks_spaces;
  }
  return AddedTokens(std::move(selected));
}

bool has_space_after_other_text(const Token& token) {
  const size_t space = token.bytes.find(' ', token.bytes.find_first_not_of(' '));
  return token.kind == TokenKind::kNormal && space != std::string::npos;
}

std::vector<WordPattern> compile_word_patterns(const Definition& definition) {
  std::vector<WordPattern> patterns(definition.word_patterns.begin(), definition.word_patterns.end());
  // SentencePiece merges across a whole text. Cutting it where no token reaches over is the same, faster.
  if (patterns.empty() && !definition.ignore_merges &&
      std::ranges::none_of(definition.tokens, has_space_after_other_text)) {
    patterns.emplace_back(" +[^ ]*");
  }
  return patterns;
}

Tokenizer load_tokenizer(const Checkpoint& checkpoint) {
  try {
    const bool is_gguf = checkpoint.format() == Checkpoint::Format::kGguf;
    return Tokenizer(is_gguf ? read_gguf_definition(checkpoint) : read_hugging_face_definition(checkpoint));
  } catch (const Error& error) {
    fail("cannot use the tokenizer of {}: {}.\nCorrect that, or use another model.",
         checkpoint.path().string(), error.what());
  }
}

}  // namespace
}  // namespace tokenizing

struct Tokenizer::Content {
  explicit Content(tokenizing::Definition source)
      : definition(tokenizing::with_checked_ids(std::move(source))),
        added_in_raw_text(tokenizing::select_added_tokens(definition, false)),
        added_in_normalized_text(tokenizing::select_added_tokens(definition, true)),
        word_patterns(tokenizing::compile_word_patterns(definition)) {
    if (definition.algorithm == tokenizing::Algorithm::kBpe) {
      bpe.emplace(definition);
    } else {
      subwords.emplace(definition);
    }
    for (const auto& token : definition.added) added_ids.emplace(token.spelling, token.id);
    definition.merges = std::vector<tokenizing::Merge>();
  }

  std::vector<TokenId> encode(std::string_view text, std::span<const ByteRange> plain,
                              Framing framing) const {
    std::vector<TokenId> out;
    for (const auto& [between, token] : added_in_raw_text.split(text, plain)) {
      if (!between.empty()) append_stretch(between, between.data() == text.data(), out);
      if (token != nullptr) out.push_back(token->id);
    }
    if (framing == Framing::kAddSpecialTokens) {
      const bool has_bos = !out.empty() && out.front() == definition.bos;
      if (!has_bos) out.insert(out.begin(), definition.prefix.begin(), definition.prefix.end());
      out.insert(out.end(), definition.suffix.begin(), definition.suffix.end());
    }
    return out;
  }

  void append_stretch(std::string_view raw, bool starts_text, std::vector<TokenId>& out) const {
    using enum tokenizing::LeadingSpace;
    const std::string text = tokenizing::normalize(definition, raw);
    for (const auto& [between, token] : added_in_normalized_text.split(text)) {
      const bool wants_space =
          definition.leading_space == kUnlessPresent ||
          (definition.leading_space == kAtStartUnlessPresent && starts_text && between.data() == text.data());
      if (wants_space && !between.empty() && between.front() != ' ') {
        append_words(" " + std::string(between), out);
      } else {
        append_words(between, out);
      }
      if (token != nullptr) out.push_back(token->id);
    }
  }

  void append_words(std::string_view text, std::vector<TokenId>& out) const {
    if (subwords) return subwords->encode(text, out);
    std::vector<std::string_view> words{text};
    for (const auto& pattern : word_patterns) words = pattern.split(words);
    bpe->encode(words, out);
  }

  const tokenizing::Token* find(TokenId id) const {
    return id >= 0 && id < std::ssize(definition.tokens) ? &definition.tokens[id] : nullptr;
  }

  tokenizing::Definition definition;
  tokenizing::AddedTokens added_in_raw_text;
  tokenizing::AddedTokens added_in_normalized_text;
  std::vector<tokenizing::WordPattern> word_patterns;
  std::optional<tokenizing::Bpe> bpe;  // One of these two.
  std::optional<tokenizing::Subwords> subwords;
  std::map<std::string_view, TokenId> added_ids;
};

Tokenizer::Tokenizer(const Checkpoint& checkpoint) : Tokenizer(tokenizing::load_tokenizer(checkpoint)) {}
Tokenizer::Tokenizer(tokenizing::Definition definition)
    : content_(std::make_unique<Content>(std::move(definition))) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<TokenId> Tokenizer::encode(std::string_view text, Framing framing) const {
  return content_->encode(text, {}, framing);
}

std::vector<TokenId> Tokenizer::encode(const MarkedText& text, Framing framing) const {
  return content_->encode(text.text, text.from_request, framing);
}

TokenFrame Tokenizer::frame() const {
  const auto& definition = content_->definition;
  return {definition.prefix, definition.separator, definition.suffix, definition.marks_second_text};
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(content_->definition.tokens.size()); }

std::string_view Tokenizer::bytes(TokenId token) const {
  const auto* entry = content_->find(token);
  return entry != nullptr ? std::string_view(entry->bytes) : std::string_view();
}

bool Tokenizer::is_control(TokenId token) const {
  const auto* entry = content_->find(token);
  return entry != nullptr && entry->kind == tokenizing::TokenKind::kControl;
}

std::optional<TokenId> Tokenizer::find_added(std::string_view spelling) const {
  const auto found = content_->added_ids.find(spelling);
  return found == content_->added_ids.end() ? std::nullopt : std::optional(found->second);
}

std::optional<TokenId> Tokenizer::bos() const { return content_->definition.bos; }
std::optional<TokenId> Tokenizer::eos() const { return content_->definition.eos; }
std::string_view Tokenizer::bos_text() const { return bytes(bos().value_or(-1)); }
std::string_view Tokenizer::eos_text() const { return bytes(eos().value_or(-1)); }

std::span<const TokenId> Tokenizer::end_of_generation() const {
  return content_->definition.end_of_generation;
}

bool Tokenizer::ends_generation(TokenId token) const {
  return std::ranges::binary_search(end_of_generation(), token);
}

bool Tokenizer::adds_leading_space() const {
  const auto& definition = content_->definition;
  return content_->subwords ||
         (definition.sentencepiece && definition.leading_space != tokenizing::LeadingSpace::kNever);
}

}  // namespace stoker
