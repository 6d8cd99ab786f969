#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>
#include <openssl/evp.h>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "formats/json_object.h"
#include "text/tokenizer/definition.h"
#include "text/tokenizer/spelling.h"
#include "text/tokenizer/word_pattern.h"

namespace stoker::tokenizing {
namespace {

using nlohmann::json;

// Null if absent, which these files do not tell from null.
const json& setting(const json& object, const char* key) {
  static const json kAbsent;
  const auto found = object.find(key);
  return found == object.end() ? kAbsent : *found;
}

// The library's own conversion would wrap a large number round, or cut off a fraction.
TokenId token_id(const json& number) {
  if (!number.is_number_unsigned() || number.get<uint64_t>() >= kMaxTokens) {
    fail("the token id {} is not between 0 and {}", number.is_number() ? number.dump() : number.type_name(),
         kMaxTokens - 1);
  }
  return number;
}

// The three long lists are kept out of the tree for speed.
struct TokenizerFile {
  json settings;
  std::vector<std::pair<std::string, TokenId>> vocabulary;
  std::vector<Merge> merges;  // As spelled in the file; the older form has all of "left right" in `left`.
  std::vector<json> added_tokens;
};

TokenizerFile parse_tokenizer_file(std::string_view text) {
  using Event = json::parse_event_t;
  constexpr int kMaxDepth = 32;
  constexpr int kEntryDepth = 3;
  constexpr int kMaxObjects = 1000;  // In the tree. After each, the library scans all of its parent.
  enum class Section { kOther, kVocabulary, kMerges, kAddedTokens };

  TokenizerFile file;
  bool in_model = false;
  int objects = 0;
  Section section = Section::kOther;
  file.settings = json::parse(text, [&](int depth, Event event, json& item) {
    if (depth > kMaxDepth) fail("tokenizer.json is nested more than {} deep", kMaxDepth);
    if (event == Event::key && depth < kEntryDepth) {
      if (depth == 1) in_model = item == "model";
      section = !in_model          ? Section::kOther
                : item == "vocab"  ? Section::kVocabulary
                : item == "merges" ? Section::kMerges
                                   : Section::kOther;
      if (depth == 1 && item == "added_tokens") section = Section::kAddedTokens;
    }
    if (section == Section::kAddedTokens && depth == 2) {
      if (event == Event::object_start || event == Event::array_start) return true;
      file.added_tokens.push_back(std::move(item));
      return false;
    }
    if (event == Event::object_start && ++objects > kMaxObjects)
      fail("tokenizer.json has more than {} objects beside its added tokens", kMaxObjects);
    if (depth != kEntryDepth) return true;
    if (section == Section::kVocabulary && event == Event::key) {
      file.vocabulary.emplace_back(item.get<std::string>(), -1);
      return false;
    }
    if (section == Section::kVocabulary && event == Event::value && !file.vocabulary.empty()) {
      file.vocabulary.back().second = token_id(item);
    }
    if (section != Section::kMerges || event == Event::array_start) return true;
    file.merges.push_back(item.is_array() ? Merge{item.at(0), item.at(1)} : Merge{.left = item});
    return false;
  });
  return file;
}

// The steps of a normalizer, pre-tokenizer or the like, with sequences spread out.
std::vector<json> steps_of(const json& stage, const char* list_key) {
  if (stage.is_null()) return {};
  if (stage.at("type") != "Sequence") return std::vector<json>(1, stage);
  std::vector<json> steps;
  for (const json& part : stage.at(list_key))
    std::ranges::move(steps_of(part, list_key), std::back_inserter(steps));
  return steps;
}

[[noreturn]] void refuse_step(std::string_view stage, const json& step) {
  fail("the {} {:.300} is not supported", stage, step.dump(-1, ' ', true));
}

void read_normalizer(const json& normalizer, Definition& definition) {
  for (const json& step : steps_of(normalizer, "normalizers")) {
    const json& type = step.at("type");
    if (type == "NFC") {
      definition.nfc = true;
    } else if (type == "Prepend" && step.at("prepend") == kSpaceMarker) {
      definition.leading_space = LeadingSpace::kAlways;
    } else if (type == "Replace" && setting(step.at("pattern"), "String") == " " &&
               step.at("content") == kSpaceMarker) {
      definition.sentencepiece = definition.normalizer_marks_spaces = true;
    } else {
      refuse_step("normalizer", step);
    }
  }
}

void read_metaspace(const json& step, Definition& definition) {
  if (step.at("replacement") != kSpaceMarker) refuse_step("pre-tokenizer", step);
  definition.sentencepiece = true;
  const std::string scheme =
      step.value("prepend_scheme", step.value("add_prefix_space", true) ? "always" : "never");
  if (scheme != "never" && definition.leading_space == LeadingSpace::kNever) {
    definition.leading_space =
        scheme == "first" ? LeadingSpace::kAtStartUnlessPresent : LeadingSpace::kUnlessPresent;
  }
  if (step.value("split", true)) definition.word_patterns.emplace_back(" [^ ]*");
}

void read_byte_level_steps(const std::vector<json>& steps, Definition& definition) {
  for (const json& step : steps) {
    const json& type = step.at("type");
    const bool last = &step == &steps.back();
    const bool adds_space = step.value("add_prefix_space", false);
    if (type == "ByteLevel" && last && (!adds_space || steps.size() == 1)) {
      if (adds_space) definition.leading_space = LeadingSpace::kUnlessPresent;
      if (step.value("use_regex", true)) definition.word_patterns.emplace_back(kGpt2Words);
    } else if (type == "Digits" && !last) {
      definition.word_patterns.push_back(std::string(kSingleDigits) +
                                         (step.at("individual_digits") ? "" : "+"));
    } else if (type == "Split" && !last && step.at("behavior") == "Isolated" &&
               step.at("pattern").contains("Regex")) {
      definition.word_patterns.push_back(step.at("pattern").at("Regex"));
    } else {
      refuse_step("pre-tokenizer", step);
    }
  }
}

// Gemma has such a step. It finds nothing, since the normalizer has replaced all spaces by then.
bool splits_at_spaces(const json& step) {
  return step.at("type") == "Split" && setting(step.at("pattern"), "String") == " " &&
         !step.value("invert", false);
}

void read_pre_tokenizer(const json& pre_tokenizer, Definition& definition) {
  const std::vector<json> steps = steps_of(pre_tokenizer, "pretokenizers");
  if (steps.size() == 1 && steps[0].at("type") == "Metaspace") return read_metaspace(steps[0], definition);
  if (definition.sentencepiece && std::ranges::all_of(steps, splits_at_spaces)) return;
  if (steps.empty() || definition.sentencepiece || definition.leading_space != LeadingSpace::kNever) {
    refuse_step("pre-tokenizer", pre_tokenizer);
  }
  read_byte_level_steps(steps, definition);
}

// Decoding undoes what encoding did, so the decoder only has to be one that does no more than that.
void check_decoder(const json& decoder) {
  for (const json& step : steps_of(decoder, "decoders")) {
    const json& type = step.at("type");
    const bool known = type == "ByteLevel" || type == "Metaspace" || type == "ByteFallback" ||
                       type == "Fuse" || type == "WordPiece" ||
                       ((type == "Replace" || type == "Strip") && step.at("content") == " ");
    if (!known) refuse_step("decoder", step);
  }
}

// The special tokens of a template before its first text, and after each text.
std::vector<std::vector<TokenId>> read_template(const json& step, const json& pieces) {
  constexpr size_t kMaxFramingTokens = 256;
  std::vector<std::vector<TokenId>> sides(1);
  size_t count = 0;
  for (const json& piece : pieces) {
    if (piece.contains("Sequence")) {
      sides.emplace_back();
      continue;
    }
    const std::string name = piece.at("SpecialToken").at("id");
    for (const json& id : step.at("special_tokens").at(name).at("ids")) {
      sides.back().push_back(token_id(id));
      if (++count > kMaxFramingTokens) fail("the post-processor adds more than {} tokens", kMaxFramingTokens);
    }
  }
  return sides;
}

// Only a pair that is framed like one text, with a separator, can be encoded.
void read_pair_template(const json& step, Definition& definition) {
  const json& pieces = setting(step, "pair");
  const auto sides = read_template(step, pieces);
  if (sides.size() != 3 || sides[0] != definition.prefix || sides[2] != definition.suffix) return;
  definition.separator = sides[1];
  definition.marks_second_text = std::ranges::any_of(
      pieces, [](const json& piece) { return setting(setting(piece, "Sequence"), "type_id") == 1; });
}

void read_post_processor(const json& post_processor, Definition& definition) {
  for (const json& step : steps_of(post_processor, "processors")) {
    const json& type = step.at("type");
    if (type == "TemplateProcessing") {
      const auto sides = read_template(step, step.at("single"));
      for (size_t i = 0; i < sides.size(); ++i)
        std::ranges::copy(sides[i], std::back_inserter(i == 0 ? definition.prefix : definition.suffix));
      if (definition.algorithm != Algorithm::kBpe) read_pair_template(step, definition);
    } else if (definition.algorithm != Algorithm::kBpe &&
               (type == "BertProcessing" || type == "RobertaProcessing")) {
      frame_as_encoder(definition, token_id(step.at("cls").at(1)), token_id(step.at("sep").at(1)),
                       type == "BertProcessing" ? PairStyle::kBert : PairStyle::kRoberta);
    } else if (type != "ByteLevel") {  // That moves offsets only.
      refuse_step("post-processor", step);
    }
  }
}

// The oldest files do not name the type.
Algorithm algorithm_of(const json& model) {
  const json& type = setting(model, "type");
  if (type.is_null() ? model.contains("unk_id") : type == "Unigram") return Algorithm::kUnigram;
  if (type.is_null() ? model.contains("max_input_chars_per_word") : type == "WordPiece")
    return Algorithm::kWordPiece;
  return Algorithm::kBpe;
}

void read_word_piece(const TokenizerFile& file, Definition& definition) {
  const json& normalizer = setting(file.settings, "normalizer");
  const json& pre_tokenizer = setting(file.settings, "pre_tokenizer");
  if (setting(normalizer, "type") != "BertNormalizer") refuse_step("normalizer", normalizer);
  if (setting(pre_tokenizer, "type") != "BertPreTokenizer") refuse_step("pre-tokenizer", pre_tokenizer);
  const json& strips = setting(normalizer, "strip_accents");
  definition.bert_normalizer = {.cleans = normalizer.at("clean_text"),
                                .isolates_chinese = normalizer.at("handle_chinese_chars"),
                                .strips_accents = strips.is_null() ? normalizer.at("lowercase") : strips,
                                .lowercases = normalizer.at("lowercase")};

  const json& model = file.settings.at("model");
  const std::string continuation = model.at("continuing_subword_prefix");
  const std::string unknown = model.at("unk_token");
  if (continuation.empty()) fail("continuing_subword_prefix is empty");
  definition.max_word_characters = token_id(model.at("max_input_chars_per_word"));
  for (const auto& [spelling, id] : file.vocabulary) {
    token_slot(definition, id) = {
        spelling.starts_with(continuation) ? spelling.substr(continuation.size()) : " " + spelling,
        TokenKind::kNormal};
    if (spelling == unknown) definition.unknown = id;
  }
}

std::string decode_charsmap(const std::string& base64) {
  std::string bytes(base64.size(), '\0');
  const int length =
      EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                      reinterpret_cast<const uint8_t*>(base64.data()), static_cast<int>(base64.size()));
  if (length < 0) fail("precompiled_charsmap is not base64");
  bytes.resize(length);  // Padding gives null bytes, which do no harm there.
  return bytes;
}

// Converters have had several ways to spell SentencePiece's dropping of extra white space. As in
// transformers, all of them count as a split at white space.
void read_unigram_steps(const json& settings, Definition& definition) {
  bool drops_extra_space = false;
  for (const json& step : steps_of(setting(settings, "normalizer"), "normalizers")) {
    const json& type = step.at("type");
    if (type == "Precompiled" && definition.charsmap.empty()) {
      definition.charsmap = decode_charsmap(step.at("precompiled_charsmap"));
    } else if (type == "Replace" && setting(step.at("pattern"), "Regex") == " {2,}" &&
               (step.at("content") == " " || step.at("content") == kSpaceMarker)) {
      drops_extra_space = true;
    } else if (type != "Strip") {
      refuse_step("normalizer", step);
    }
  }
  const json& pre_tokenizer = setting(settings, "pre_tokenizer");
  const std::vector<json> steps = steps_of(pre_tokenizer, "pretokenizers");
  const bool splits =
      steps.size() == 2 ? steps[0].at("type") == "WhitespaceSplit" : steps.size() == 1 && drops_extra_space;
  if (!splits || steps.back().at("type") != "Metaspace") refuse_step("pre-tokenizer", pre_tokenizer);
  Definition spacing;
  read_metaspace(steps.back(), spacing);
  if (spacing.leading_space != LeadingSpace::kUnlessPresent) refuse_step("pre-tokenizer", pre_tokenizer);
}

void read_unigram(const json& settings, Definition& definition) {
  definition.sentencepiece = true;
  read_unigram_steps(settings, definition);
  const json& model = settings.at("model");
  if (setting(model, "byte_fallback") == true) refuse_step("byte_fallback", true);
  definition.unknown = token_id(model.at("unk_id"));
  for (const json& entry : model.at("vocab")) {
    token_slot(definition, static_cast<TokenId>(definition.scores.size())) =
        read_token(entry.at(0).get_ref<const std::string&>(), true);
    definition.scores.push_back(entry.at(1));
  }
}

void check_bpe_settings(const json& model) {
  if (model.value("type", "BPE") != "BPE") refuse_step("model type", model.at("type"));
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const json& value = setting(model, key);
    // NOLINTNEXTLINE(readability-container-size-empty): json::empty() is false for every string.
    if (!value.is_null() && value != "" && value != 0) refuse_step(key, value);
  }
}

void read_bpe_model(TokenizerFile& file, Definition& definition) {
  const json& model = file.settings.at("model");
  definition.ignore_merges = setting(model, "ignore_merges") == true;
  definition.fuse_unknown = setting(model, "fuse_unk") == true;
  const bool byte_fallback = setting(model, "byte_fallback") == true;
  const json& unknown = setting(model, "unk_token");
  const std::string unknown_spelling = unknown.is_null() ? "" : unknown.get<std::string>();

  definition.tokens.reserve(file.vocabulary.size());
  for (const auto& [spelling, id] : file.vocabulary) {
    Token& token = token_slot(definition, id) = read_token(spelling, definition.sentencepiece);
    if (token.kind == TokenKind::kByte && !byte_fallback) token.kind = TokenKind::kUnreachable;
    if (!unknown.is_null() && spelling == unknown_spelling) definition.unknown = id;
  }
  definition.merges = std::move(file.merges);
  for (Merge& merge : definition.merges) {
    merge = merge.right.empty() ? read_merge(merge.left, definition.sentencepiece)
                                : read_merge(merge.left, merge.right, definition.sentencepiece);
  }
}

// Some models, such as DeepSeek's, do not mark even their role tokens as special.
bool is_spelled_as_control(std::string_view spelling) {
  return (spelling.starts_with("<|") && spelling.ends_with("|>")) ||
         (spelling.starts_with("<\uFF5C") && spelling.ends_with("\uFF5C>"));
}

void read_added_token(const json& entry, TokenId id, Definition& definition) {
  const std::string spelling = entry.at("content");
  if (entry.value("single_word", false))
    fail("single_word, set for the added token {}, is not supported", spelling);
  add_token(definition, {.spelling = spelling,
                         .id = id,
                         .control = entry.value("special", false) || is_spelled_as_control(spelling),
                         .takes_space_before = entry.value("lstrip", false),
                         .takes_space_after = entry.value("rstrip", false),
                         .matches_normalized_text = entry.value("normalized", false)});
}

Definition read_tokenizer_file(std::string_view text) {
  TokenizerFile file = parse_tokenizer_file(text);
  const json& settings = file.settings;
  Definition definition{.algorithm = algorithm_of(settings.at("model"))};
  if (definition.algorithm == Algorithm::kWordPiece) {
    read_word_piece(file, definition);
  } else if (definition.algorithm == Algorithm::kUnigram) {
    read_unigram(settings, definition);
  } else {
    check_bpe_settings(settings.at("model"));
    read_normalizer(setting(settings, "normalizer"), definition);
    read_pre_tokenizer(setting(settings, "pre_tokenizer"), definition);
    read_bpe_model(file, definition);
  }
  check_decoder(setting(settings, "decoder"));
  read_post_processor(setting(settings, "post_processor"), definition);
  for (const json& entry : file.added_tokens) read_added_token(entry, token_id(entry.at("id")), definition);
  return definition;
}

// From "<s>" or {"content": "<s>"}.
std::optional<TokenId> find_named_token(const json& name, const Definition& definition) {
  if (name.is_null()) return std::nullopt;
  const std::string spelling = name.is_object() ? name.at("content") : name;
  const auto found = std::ranges::find(definition.tokens, spelling, &Token::bytes);
  return found == definition.tokens.end() ? std::nullopt
                                          : std::optional<TokenId>(found - definition.tokens.begin());
}

void read_named_tokens(const json& config, Definition& definition) {
  for (const auto& [key, entry] : setting(config, "added_tokens_decoder").items()) {
    const TokenId id = token_id(json::parse(key));
    if (token_slot(definition, id).bytes.empty()) read_added_token(entry, id, definition);
  }
  if (!definition.bos) definition.bos = find_named_token(setting(config, "bos_token"), definition);
  if (!definition.eos) definition.eos = find_named_token(setting(config, "eos_token"), definition);
}

void read_numbered_tokens(const json& config, Definition& definition) {
  for (const json& id : setting(config, "eos_token_id")) {  // One number iterates as a list of one.
    if (id >= 0 && id < definition.tokens.size()) definition.end_of_generation.push_back(id);
  }
}

// Calls `read` with the text of the file, if there is one, and names the file in JSON errors.
template <typename Read>
bool read_tokenizer_side_file(const Checkpoint& checkpoint, std::string_view name, Read read) {
  const std::optional<std::string> text = checkpoint.read_side_file(name);
  try {
    if (text) read(*text);
  } catch (const json::exception& error) {
    fail("{} is malformed: {:.300}", name, error.what());
  }
  return text.has_value();
}

bool names_tokenizer_code(const Checkpoint& checkpoint) {
  const std::optional<std::string> text = checkpoint.read_side_file("tokenizer_config.json");
  return text && parse_json_object(*text, "tokenizer_config.json").contains("auto_map");
}

}  // namespace

Definition read_hugging_face_definition(const Checkpoint& checkpoint) {
  Definition definition;
  if (!read_tokenizer_side_file(checkpoint, "tokenizer.json",
                                [&](std::string_view text) { definition = read_tokenizer_file(text); })) {
    if (names_tokenizer_code(checkpoint)) {
      fail(
          "the tokenizer is Python code that comes with the model, and Stoker runs no such code. Use a GGUF "
          "file of the model, which holds the tokenizer as data");
    }
    fail("tokenizer.json is missing; `save_pretrained` in transformers writes it from the older files");
  }
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    read_tokenizer_side_file(checkpoint, name, [&](std::string_view text) {
      read_named_tokens(parse_json_object(text, name), definition);
    });
  }
  for (const char* name : {"config.json", "generation_config.json"}) {
    read_tokenizer_side_file(checkpoint, name, [&](std::string_view text) {
      read_numbered_tokens(parse_json_object(text, name), definition);
    });
  }
  if (!definition.eos && !definition.end_of_generation.empty())
    definition.eos = definition.end_of_generation[0];
  for (const AddedToken& token : definition.added) {
    if (spells_end_of_turn(token.spelling, token.control)) definition.end_of_generation.push_back(token.id);
  }
  if (!definition.bos && !definition.prefix.empty()) definition.bos = definition.prefix[0];
  return definition;
}

}  // namespace stoker::tokenizing
