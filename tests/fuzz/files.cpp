// Targets that read files: models, their tokenizers and the disk cache.

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <string>

#include "formats/assembly.h"
#include "formats/checkpoint.h"
#include "formats/model_file.h"
#include "formats/model_folder.h"
#include "formats/safetensors.h"
#include "fuzz.h"
#include "models/generation_defaults.h"
#include "models/pooling_files.h"
#include "models/spec.h"
#include "models/vision/vision_spec.h"
#include "state/tiers/disk_tier.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker::fuzz {
namespace {

namespace fs = std::filesystem;

// An input holds a header only. A hole after it stands for the weights.
constexpr uint64_t kHollowBytes = 1 << 26;

// AddressSanitizer does not see where a mapped file ends.
void check_tensors_lie_in_files(const Checkpoint& checkpoint) {
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    for (const std::span<const std::byte> part : tensor.parts()) {
      STOKER_CHECK(part.empty() || std::ranges::any_of(checkpoint.files(), [&](const ModelFile& file) {
                     const auto content = std::as_bytes(std::span(file.content()));
                     return part.data() >= content.data() && part.size() <= content.size() &&
                            part.data() + part.size() <= content.data() + content.size();
                   }));
    }
  }
}

// From copies on the heap, so that AddressSanitizer sees whether the parts are as large as the shape needs.
void decode_ends_of_imported(const Checkpoint& checkpoint) {
  for (StoredTensor tensor : checkpoint.tensors()) {
    if (!needs_assembly(tensor) || tensor.shape.size() < 2 || tensor.bytes.empty() ||
        tensor.file_bytes() > 1 << 20)
      continue;
    std::vector<std::vector<std::byte>> copies;
    for (auto* part : {&tensor.bytes, &tensor.scales.bytes, &tensor.zeros.bytes, &tensor.factors.bytes})
      *part = copies.emplace_back(part->begin(), part->end());
    const WeightView whole = WeightView::of(tensor);
    decode(whole.cut_rows({whole.rows.count - 1, 1}));
  }
}

void use_tokenizer(const Checkpoint& checkpoint) {
  const Tokenizer tokenizer(checkpoint);
  const std::vector<TokenId> tokens = tokenizer.encode(
      "<s> ab  abc's 123\n\n <|end|> e\u0301\u2581語\xFF<t> ", Tokenizer::Framing::kAddSpecialTokens);
  for (const TokenId token : tokens) STOKER_CHECK(token >= 0 && token < tokenizer.size());
  decode(tokenizer, tokens);
  const GrammarVocabulary vocabulary(tokenizer);
}

void read_model(const fs::path& path) {
  const Checkpoint checkpoint(path);
  check_tensors_lie_in_files(checkpoint);
  decode_ends_of_imported(checkpoint);
  accepts([&] { read_model_spec(checkpoint); });
  for (const char* family : {"qwen35", "llama"})
    accepts([&] { read_vision_spec(checkpoint, {.family = family, .width = 128}); });
  accepts([&] { read_generation_defaults(checkpoint); });
  use_tokenizer(checkpoint);
}

// Only a whole header gets the hole. Any other would be read on through it, which is slow and shows nothing.
void read_whole_or_hollow(const fs::path& weights) {
  try {
    return read_model(weights);
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("cut short: tensor") == std::string_view::npos) return;
  }
  fs::resize_file(weights, kHollowBytes);
  read_model(weights);
}

std::string with_length(std::string_view header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header);
}

}  // namespace

void gguf(std::string_view input) {
  const fs::path path = empty_folder() / "model.gguf";
  write_file(path, input);
  read_whole_or_hollow(path);
}

// config.json, the header of model.safetensors, generation_config.json, and a shard index.
void safetensors(std::string_view input) {
  const std::vector<std::string_view> parts = split_parts(input, 4);
  const fs::path& folder = empty_folder();
  write_file(folder / "raw", parts[3]);
  accepts([&] { read_safetensors(ModelFile(folder / "raw")); });
  accepts([&] {
    for (const std::string& shard : read_safetensors_index(ModelFile(folder / "raw")))
      STOKER_CHECK((folder / shard).lexically_normal().parent_path() == folder.lexically_normal());
  });
  write_file(folder / "config.json", parts[0]);
  write_file(folder / kSafetensorsFile, with_length(parts[1]));
  write_file(folder / "generation_config.json", parts[2]);
  read_whole_or_hollow(folder / kSafetensorsFile);
}

// tokenizer.json, tokenizer_config.json and config.json. A GGUF's tokenizer is part of `gguf`.
void tokenizer(std::string_view input) {
  const std::vector<std::string_view> parts = split_parts(input, 3);
  const fs::path& folder = empty_folder();
  write_file(folder / kSafetensorsFile, with_length("{}"));
  write_file(folder / "tokenizer.json", parts[0]);
  if (!parts[1].empty()) write_file(folder / "tokenizer_config.json", parts[1]);
  write_file(folder / "config.json", parts[2].empty() ? "{}" : parts[2]);
  use_tokenizer(Checkpoint(folder));
}

// The files of sentence-transformers and of ColBERT.
void pooling_files(std::string_view input) {
  constexpr std::array kNames{"modules.json",
                              "1_Pooling/config.json",
                              "1_LogitScore/config.json",
                              "sentence_bert_config.json",
                              "config_sentence_transformers.json",
                              "tokenizer_config.json",
                              "artifact.metadata"};
  const std::vector<std::string_view> parts = split_parts(input, kNames.size());
  const fs::path& folder = empty_folder();
  write_file(folder / kSafetensorsFile, with_length("{}"));
  write_file(folder / "config.json", R"({"model_type": "bert"})");
  for (size_t i = 0; i < kNames.size(); ++i) {
    fs::create_directories((folder / kNames[i]).parent_path());
    if (!parts[i].empty()) write_file(folder / kNames[i], parts[i]);
  }
  const Checkpoint checkpoint(folder);
  ModelSource source(checkpoint);
  PoolingFiles files = read_pooling_files(source);
  STOKER_CHECK(read_late_interaction(checkpoint, files).query_length > 0 && files.max_tokens.value_or(1) > 0);
}

// Bits to flip in the file of an entry, whose length it also sets; then the names of a stray namespace and
// file. Only the file as it was written may be taken for the entry.
void cache_file(std::string_view input) {
  const std::vector<std::string_view> parts = split_parts(input, 3);
  const fs::path& folder = empty_folder();
  const EntryKind kind = kEntryKinds[input.size() % kEntryKinds.size()];
  constexpr Digest kBinding{1}, kKey{2};
  constexpr std::array<std::byte, 64> kPage{std::byte{3}};
  const auto make_tier = [&] {
    return DiskTier({CacheFolder(folder), "fuzz", [&](const std::stop_token&) { return kBinding; }},
                    6 * disk_bytes(1), {{kPage.size(), kPage.size(), kPage.size()}});
  };
  {
    DiskTier first = make_tier();
    first.open({});
    STOKER_CHECK(first.write(kind, kKey, kPage.data()));
  }

  const fs::path path = folder / namespace_name(kBinding) / entry_file_name(kind, kKey);
  std::ifstream file(path, std::ios::binary);
  const std::string written(std::istreambuf_iterator<char>(file), {});
  std::string changed(parts[0]);
  for (size_t at = 0; at < std::min(written.size(), changed.size()); ++at) changed[at] ^= written[at];
  write_file(path, changed);

  const auto is_file_name = [](std::string_view name) {
    return !name.empty() && name.size() < 200 && name[0] != '.' &&
           name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos;
  };
  if (is_file_name(parts[1]) && is_file_name(parts[2]) && fs::create_directory(folder / parts[1]))
    write_file(folder / parts[1] / parts[2], changed);

  DiskTier second = make_tier();
  const bool is_listed = std::ranges::count(second.open({})[kind].keys, kKey) == 1;
  std::array<std::byte, kPage.size()> page{};
  const bool is_read = is_listed && second.read(kind, kKey, page.data());
  STOKER_CHECK(is_read == (changed == written));
  STOKER_CHECK(!is_read || page == kPage);
  second.clear(kSoleTenant);
  STOKER_CHECK(!fs::exists(path));
}

}  // namespace stoker::fuzz
