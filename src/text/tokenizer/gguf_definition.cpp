#include <algorithm>
#include <array>
#include <cmath>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "text/tokenizer/definition.h"
#include "text/tokenizer/spelling.h"
#include "text/tokenizer/word_pattern.h"

namespace stoker::tokenizing {
namespace {

constexpr std::string_view kLlama3Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                         R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kO200kWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kSeedCoderWords = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                             R"(| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kMiniCpmWords = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+)"
                                           R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kBloomWords = " ?[^(\\s|.,!?\u2026\u3002\uFF0C\u3001\u0964\u06D4\u060C)]+";
constexpr std::string_view kDeepSeekCjk = "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+";

// A GGUF file holds only the name of its byte-level pipeline. This is what the names stand for.
struct NamedPipeline {
  std::string_view names;                    // With a space between them.
  std::array<std::string_view, 5> patterns;  // As in Definition. The last ones may be empty.
  bool nfc = false;
  bool ignore_merges = false;
  bool adds_bos = false;  // Unless the file says otherwise.

  bool has_name(std::string_view name) const {
    return name.find(' ') == std::string_view::npos &&
           fmt::format(" {} ", names).find(fmt::format(" {} ", name)) != std::string::npos;
  }
};

constexpr std::array kNamedPipelines = std::to_array<NamedPipeline>({
    {.names = "gpt-2 a.x-4.0 gigachat granite-docling mellum trillion", .patterns = {kGpt2Words}},
    {.names = "smollm minerva-7b refact starcoder", .patterns = {kSingleDigits, kGpt2Words}},
    {.names = "llama-bpe llama3 llama-v3 falcon3 midm-2.0",
     .patterns = {kLlama3Words},
     .ignore_merges = true,
     .adds_bos = true},
    {.names = "smaug-bpe dbrx", .patterns = {kLlama3Words}},
    {.names = "qwen2 deepseek-r1-qwen domyn-edge f2llmv2", .patterns = {kQwen2Words}, .nfc = true},
    {.names = "kormo megrez", .patterns = {kQwen2Words}},
    {.names = "qwen35", .patterns = {kQwen35Words}, .nfc = true},
    {.names = "tekken pixtral", .patterns = {kTekkenWords}, .ignore_merges = true, .adds_bos = true},
    {.names = "gpt-4o llama4", .patterns = {kO200kWords}, .ignore_merges = true},
    {.names = "kanana2", .patterns = {kO200kWords}},
    {.names = "seed-coder", .patterns = {kSeedCoderWords}},
    {.names = "minicpm5", .patterns = {R"(\p{N}{1,3})", kMiniCpmWords}, .ignore_merges = true},
    {.names = "poro-chat", .patterns = {kBloomWords}},
    {.names = "viking", .patterns = {kBloomWords, kSingleDigits}},
    {.names = "deepseek-coder",
     .patterns = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", kDeepSeekCjk, kSingleDigits}},
});

enum class GgufTokenType { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// The library would cast these to integers, whatever their size.
bool holds_floats(const nlohmann::json& value) {
  return std::ranges::any_of(value,
                             &nlohmann::json::is_number_float);  // One number iterates as a list of one.
}

// The keys that start with "tokenizer.ggml.".
class TokenizerKeys {
 public:
  explicit TokenizerKeys(const nlohmann::json& metadata) : metadata_(metadata) {}

  template <typename T>
  std::optional<T> get(std::string_view name) const {
    const std::string key = fmt::format("tokenizer.ggml.{}", name);
    const auto found = metadata_.find(key);
    if (found == metadata_.end()) return std::nullopt;
    try {
      if (!std::is_same_v<T, std::vector<float>> && holds_floats(*found)) fail("{} has the wrong type", key);
      return found->get<T>();
    } catch (const nlohmann::json::exception&) {
      fail("{} has the wrong type", key);
    }
  }

  template <typename T>
  T require(std::string_view name) const {
    std::optional<T> value = get<T>(name);
    if (!value) fail("tokenizer.ggml.{} is missing", name);
    return std::move(*value);
  }

  // Some writers store -1 for "none".
  std::optional<TokenId> token(std::string_view role) const {
    const auto id = get<TokenId>(fmt::format("{}_token_id", role));
    return id == -1 ? std::nullopt : id;
  }

 private:
  const nlohmann::json& metadata_;
};

void read_gguf_tokens(const TokenizerKeys& keys, Definition& definition) {
  const auto spellings = keys.require<std::vector<std::string_view>>("tokens");
  const auto types = keys.get<std::vector<GgufTokenType>>("token_type")
                         .value_or(std::vector(spellings.size(), GgufTokenType::kNormal));
  if (types.size() != spellings.size())
    fail("there are {} token types for {} tokens", types.size(), spellings.size());

  definition.tokens.reserve(spellings.size());
  for (TokenId id = 0; id < std::ssize(spellings); ++id) {
    const bool is_marked = types[id] == GgufTokenType::kControl || types[id] == GgufTokenType::kUnknown;
    const bool is_added = is_marked || types[id] == GgufTokenType::kUserDefined;
    const bool ends = is_added && spells_end_of_turn(spellings[id], is_marked);
    if (is_added) {
      add_token(definition, {.spelling = std::string(spellings[id]), .id = id, .control = is_marked || ends});
    } else {
      const bool unused = types[id] == GgufTokenType::kUnused;
      token_slot(definition, id) = unused ? Token{} : read_token(spellings[id], definition.sentencepiece);
    }
    if (ends) definition.end_of_generation.push_back(id);
  }
}

void read_gguf_special_tokens(const TokenizerKeys& keys, bool adds_bos, Definition& definition) {
  definition.bos = keys.token("bos");
  definition.eos = keys.token("eos");
  for (const auto id : {keys.token("eot"), keys.token("eom")}) {
    if (id) definition.end_of_generation.push_back(*id);
  }
  if (definition.bos && keys.get<bool>("add_bos_token").value_or(adds_bos))
    definition.prefix = {*definition.bos};
  if (definition.eos && keys.get<bool>("add_eos_token").value_or(false))
    definition.suffix = {*definition.eos};
}

// Where the file's tokenizer.json had a Metaspace step, the converter notes its scheme.
LeadingSpace read_gguf_leading_space(const TokenizerKeys& keys, bool is_usual) {
  if (!keys.get<bool>("add_space_prefix").value_or(true)) return LeadingSpace::kNever;
  const auto scheme = keys.get<std::string_view>("metaspace.prepend_scheme");
  if (!scheme) return is_usual ? LeadingSpace::kAlways : LeadingSpace::kNever;
  if (scheme == "always") return LeadingSpace::kUnlessPresent;
  if (scheme == "first") return LeadingSpace::kAtStartUnlessPresent;
  if (scheme != "never") fail("tokenizer.ggml.metaspace.prepend_scheme = \"{}\" is not supported", *scheme);
  return LeadingSpace::kNever;
}

void read_gguf_normalizer(const TokenizerKeys& keys, Definition& definition) {
  for (const char* step : {"remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"}) {
    if (keys.get<bool>(step).value_or(false)) fail("tokenizer.ggml.{} is not supported", step);
  }
  if (!keys.get<std::vector<int>>("precompiled_charsmap").value_or(std::vector<int>()).empty()) {
    fail("tokenizer.ggml.precompiled_charsmap is not supported");
  }
  definition.nfc = keys.get<bool>("normalizer.nfc").value_or(definition.nfc);
}

void read_gguf_merges(const TokenizerKeys& keys, Definition& definition) {
  const auto merges = keys.require<std::vector<std::string_view>>("merges");
  definition.merges.reserve(merges.size());
  for (const std::string_view pair : merges)
    definition.merges.push_back(read_merge(pair, definition.sentencepiece));
}

// Gemma's tokenizer, converted from tokenizer.json: SentencePiece's spelling, with merges in place of scores.
Definition read_gguf_gemma(const TokenizerKeys& keys) {
  Definition definition{.sentencepiece = true,
                        .leading_space = read_gguf_leading_space(keys, /*is_usual=*/false),
                        .unknown = keys.token("unknown"),
                        .fuse_unknown = true};
  read_gguf_tokens(keys, definition);
  read_gguf_merges(keys, definition);
  read_gguf_special_tokens(keys, true, definition);
  return definition;
}

Definition read_gguf_sentencepiece(const TokenizerKeys& keys) {
  Definition definition{.sentencepiece = true,
                        .leading_space = read_gguf_leading_space(keys, /*is_usual=*/true),
                        .unknown = keys.token("unknown"),
                        .fuse_unknown = true};
  read_gguf_tokens(keys, definition);
  definition.scores = keys.require<std::vector<float>>("scores");
  if (definition.scores.size() != definition.tokens.size() ||
      std::ranges::any_of(definition.scores, [](float score) { return std::isnan(score); })) {
    fail("tokenizer.ggml.scores does not hold one number for each token");
  }
  read_gguf_special_tokens(keys, true, definition);
  return definition;
}

Definition read_gguf_byte_level(const TokenizerKeys& keys) {
  const auto name = keys.require<std::string_view>("pre");
  const auto* pipeline =
      std::ranges::find_if(kNamedPipelines, [&](const NamedPipeline& one) { return one.has_name(name); });
  if (pipeline == kNamedPipelines.end()) fail("tokenizer.ggml.pre = \"{}\" is not supported", name);

  Definition definition{.nfc = pipeline->nfc, .ignore_merges = pipeline->ignore_merges};
  if (keys.get<bool>("add_space_prefix").value_or(false))
    definition.leading_space = LeadingSpace::kUnlessPresent;
  for (const std::string_view pattern : pipeline->patterns) {
    if (!pattern.empty()) definition.word_patterns.emplace_back(pattern);
  }
  read_gguf_tokens(keys, definition);
  read_gguf_merges(keys, definition);
  read_gguf_special_tokens(keys, pipeline->adds_bos, definition);
  return definition;
}

void frame_gguf_encoder(const TokenizerKeys& keys, PairStyle style, Definition& definition) {
  definition.bos = keys.token("cls") ? keys.token("cls") : keys.token("bos");
  definition.eos = keys.token("seperator") ? keys.token("seperator") : keys.token("eos");  // GGUF's spelling.
  if (!definition.bos || !definition.eos)
    fail("tokenizer.ggml.bos_token_id or seperator_token_id is missing");
  frame_as_encoder(definition, *definition.bos, *definition.eos, style);
}

// The converter respells WordPiece's tokens as SentencePiece would. Older files do not say that they are
// uncased.
Definition read_gguf_word_piece(const TokenizerKeys& keys) {
  const bool lowercases = keys.get<bool>("normalizer.lowercase").value_or(true);
  Definition definition{
      .algorithm = Algorithm::kWordPiece,
      .sentencepiece = true,
      .bert_normalizer = {.strips_accents = keys.get<bool>("normalizer.strip_accents").value_or(lowercases),
                          .lowercases = lowercases},
      .unknown = keys.token("unknown")};
  read_gguf_tokens(keys, definition);
  frame_gguf_encoder(keys, PairStyle::kBert, definition);
  return definition;
}

Definition read_gguf_unigram(const TokenizerKeys& keys) {
  if (!keys.get<bool>("add_space_prefix").value_or(true))
    fail("tokenizer.ggml.add_space_prefix = false is not supported");
  const auto charsmap =
      keys.get<std::vector<uint8_t>>("precompiled_charsmap").value_or(std::vector<uint8_t>());
  Definition definition{.algorithm = Algorithm::kUnigram,
                        .sentencepiece = true,
                        .charsmap = {charsmap.begin(), charsmap.end()},
                        .scores = keys.require<std::vector<float>>("scores"),
                        .unknown = keys.token("unknown")};
  read_gguf_tokens(keys, definition);
  if (definition.scores.size() != definition.tokens.size())
    fail("tokenizer.ggml.scores does not hold one number for each token");
  frame_gguf_encoder(keys, PairStyle::kRoberta, definition);
  return definition;
}

Definition read_gguf_model(const TokenizerKeys& keys) {
  const auto model = keys.require<std::string_view>("model");
  if (model == "llama") return read_gguf_sentencepiece(keys);
  if (model == "gemma4" || (model == "gpt2" && keys.get<std::string_view>("pre") == "gemma4"))
    return read_gguf_gemma(keys);
  if (model == "gpt2") return read_gguf_byte_level(keys);
  fail("tokenizer.ggml.model = \"{}\" is not supported", model);
}

}  // namespace

Definition read_gguf_definition(const Checkpoint& checkpoint) {
  const TokenizerKeys keys(checkpoint.metadata());
  const auto model = keys.require<std::string_view>("model");
  if (model == "bert") return read_gguf_word_piece(keys);
  if (model == "t5") return read_gguf_unigram(keys);
  Definition definition = read_gguf_model(keys);
  read_gguf_normalizer(keys, definition);
  return definition;
}

}  // namespace stoker::tokenizing
