#include "formats/checkpoint.h"

#include <algorithm>
#include <unordered_map>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/gguf.h"
#include "formats/json_object.h"
#include "formats/model_file.h"
#include "formats/safetensors.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfigFile = "config.json";

// A dangling link counts, so that reading it says what is wrong.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::vector<std::string> file_names_in(const fs::path& folder) {
  std::error_code error;
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder, error)) names.push_back(entry.path().filename());
  if (error) fail("cannot read the folder {}: {}.", folder.string(), error.message());
  std::ranges::sort(names);
  return names;
}

// For a folder without safetensors weights.
fs::path only_gguf_in(const fs::path& folder) {
  std::vector<std::string> names = file_names_in(folder);
  const bool has_pickles = std::ranges::any_of(names, [](const std::string& name) {
    return name.ends_with(".bin") || name.ends_with(".pth") || name.ends_with(".pt");
  });
  std::erase_if(names, std::not_fn(names_gguf_model));
  if (names.size() == 1) return folder / names.front();
  if (names.size() > 1)
    fail("{} holds several models. Name one of them: {}.", folder.string(), fmt::join(names, ", "));
  if (has_pickles) {
    fail(
        "{} has its weights only as PyTorch pickles, which Stoker does not load. Save them as safetensors "
        "(save_pretrained in transformers), or use a GGUF file.",
        folder.string());
  }
  fail(
      "{} holds no weights: no {}, no {} and no GGUF file. Give the model's own folder, or download it "
      "again.",
      folder.string(), kSafetensorsFile, kSafetensorsIndex);
}

void check_no_overlap(std::vector<StoredTensor>& tensors, const ModelFile& file) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.bytes.data(), tensor.bytes.size());
  });
  const auto first =
      std::ranges::adjacent_find(tensors, [](const StoredTensor& earlier, const StoredTensor& later) {
        return earlier.bytes.data() + earlier.bytes.size() > later.bytes.data();
      });
  if (first != tensors.end()) {
    file.fail_corrupt(
        fmt::format("tensors {} and {} overlap", excerpt(first[0].name), excerpt(first[1].name)));
  }
}

}  // namespace

struct Checkpoint::Content {
  Format format = Format::kGguf;
  fs::path path;
  nlohmann::json metadata = nlohmann::json::object();
  std::vector<ModelFile> files;
  std::vector<StoredTensor> tensors;
  std::unordered_map<std::string, size_t> index_by_name;

  explicit Content(const fs::path& given) {
    std::error_code error;
    const bool is_folder = fs::is_directory(given, error);
    if (error)
      fail("cannot read {}: {}. Give a GGUF file, a Hugging Face folder or a hub name (org/name).",
           given.string(), error.message());
    if (is_folder) {
      open_folder(given);
    } else if (given.extension() == ".safetensors" || given.extension() == ".json") {
      open_folder(given.has_parent_path() ? given.parent_path() : ".");
    } else {
      open_gguf(given);
    }
  }

  void open_folder(const fs::path& folder) {
    if (is_listed(folder / kSafetensorsFile)) {
      open_safetensors(folder, {std::string(kSafetensorsFile)});
    } else if (is_listed(folder / kSafetensorsIndex)) {
      open_safetensors(folder, read_safetensors_index(ModelFile(folder / kSafetensorsIndex)));
    } else {
      open_gguf(only_gguf_in(folder));
    }
  }

  void open_safetensors(const fs::path& folder, const std::vector<std::string>& shards) {
    format = Format::kHuggingFace;
    path = folder;
    const ModelFile config = open_part(folder / kConfigFile);
    metadata = parse_json_object(config.content(), config.name());
    for (const std::string& shard : shards) {
      ModelFile file = open_part(folder / shard);
      add(read_safetensors(file), file);
    }
  }

  void open_gguf(const fs::path& given) {
    const auto split = GgufSplitName::parse(given.string());
    path = split ? fs::path(split->sibling(1)) : given;
    ModelFile first = open_part(path);
    add(read_gguf(first, metadata), first);

    const nlohmann::json count = metadata.value("split.count", nlohmann::json(1));
    if (count == 0 || count == 1) return;  // Merging splits leaves 0.
    if (!split || count != split->count) {
      fail(
          "{} is one file of a split model, but its name does not say so. Give all files their original "
          "names, NAME-00001-of-0000N.gguf and so on.",
          path.string());
    }
    for (int number = 2; number <= split->count; ++number) add_split(split->sibling(number), number);
    if (metadata.value("split.tensors.count", nlohmann::json(tensors.size())) != tensors.size()) {
      fail("the splits of {} do not belong together: their tensors do not add up. Download them all again.",
           path.string());
    }
  }

  void add_split(const fs::path& split_path, int number) {
    ModelFile file = open_part(split_path);
    nlohmann::json own_metadata;
    std::vector<StoredTensor> own_tensors = read_gguf(file, own_metadata);
    if (own_metadata["split.no"] != number - 1)
      file.fail_corrupt(fmt::format("it is not split number {}", number));
    add(std::move(own_tensors), file);
  }

  static ModelFile open_part(const fs::path& part) {
    if (!is_listed(part))
      fail("{} is missing, and the model needs it. Download it into that folder.", part.string());
    return ModelFile(part);
  }

  // Takes over `file`, into which `added` points.
  void add(std::vector<StoredTensor> added, ModelFile& file) {
    check_no_overlap(added, file);
    for (StoredTensor& tensor : added) {
      if (!index_by_name.emplace(tensor.name, tensors.size()).second) {
        file.fail_corrupt(fmt::format("tensor {} appears twice", excerpt(tensor.name)));
      }
      tensors.push_back(std::move(tensor));
    }
    files.push_back(std::move(file));
  }
};

Checkpoint::Checkpoint(const fs::path& path) : content_(std::make_unique<Content>(path)) {}
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

Checkpoint::Format Checkpoint::format() const { return content_->format; }
const fs::path& Checkpoint::path() const { return content_->path; }
const nlohmann::json& Checkpoint::metadata() const { return content_->metadata; }
std::span<const ModelFile> Checkpoint::files() const { return content_->files; }
std::span<const StoredTensor> Checkpoint::tensors() const { return content_->tensors; }

std::optional<std::string> Checkpoint::read_side_file(std::string_view name) const {
  if (format() == Format::kGguf || !is_listed(path() / name)) return std::nullopt;
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const ModelFile file(path() / name);
  return std::string(
      file.content().substr(file.content().starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
}

const StoredTensor* Checkpoint::find(std::string_view name) const {
  const auto found = content_->index_by_name.find(std::string(name));
  return found == content_->index_by_name.end() ? nullptr : &content_->tensors[found->second];
}

}  // namespace stoker
