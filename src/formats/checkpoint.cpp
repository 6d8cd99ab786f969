#include "formats/checkpoint.h"

#include <algorithm>
#include <functional>
#include <map>
#include <unordered_map>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/gguf.h"
#include "formats/gguf_names.h"
#include "formats/importers.h"
#include "formats/json_object.h"
#include "formats/model_file.h"
#include "formats/model_folder.h"
#include "formats/safetensors.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

// A dangling link counts, so that reading it says what is wrong.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::string without_byte_order_mark(const ModelFile& file) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return std::string(file.content().substr(file.content().starts_with(kMark) ? kMark.size() : 0));
}

std::vector<std::string> names_ending_in(const std::set<std::string>& names, std::string_view extension) {
  std::vector<std::string> found;
  std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
    return name.ends_with(extension) && !name.starts_with('.');
  });
  return found;
}

// For a folder without safetensors weights.
std::string only_gguf_in(const fs::path& folder, const std::set<std::string>& listing) {
  const std::vector<std::string> models = gguf_models_among(listing);
  if (models.size() == 1) return models.front();
  if (models.size() > 1)
    fail("{} holds several models. Name one of them: {}.", folder.string(), fmt::join(models, ", "));
  if (listing.contains("adapter_config.json")) {
    fail("{} holds an adapter, not a model. Merge it into its base model first.", folder.string());
  }
  const auto has = [&](std::string_view extension) { return !names_ending_in(listing, extension).empty(); };
  if (has(".bin") || has(".pth") || has(".pt")) {
    fail(
        "{} has its weights only as PyTorch pickles, which Stoker does not load. Save them as safetensors "
        "(save_pretrained in transformers), or use a GGUF file.",
        folder.string());
  }
  fail("{} holds no weights: no {}, no {} and no GGUF model. Give the model's own folder.", folder.string(),
       kSafetensorsFile, kSafetensorsIndex);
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
  fs::path shown_path;
  std::set<std::string> listing;
  nlohmann::json metadata = nlohmann::json::object();
  std::vector<ModelFile> files;
  std::map<std::string_view, ModelFile> kept_side_files;  // Of a temporary copy, whose folder may be gone.
  std::vector<StoredTensor> tensors;
  std::unordered_map<std::string, size_t> index_by_name;
  std::optional<std::string> unknown_type_message;  // If set, `tensors` is incomplete.
  std::unordered_map<std::string, std::string> import_faults;

  Content(const fs::path& given, const fs::path& shown) {
    open(given);
    shown_path = shown.empty() ? path : shown;
    import_quantized();
    if (shown.empty() || format == Format::kGguf) return;
    const auto keep = [&](std::string_view name) {
      if (is_listed(path / name)) kept_side_files.emplace(name, ModelFile(path / name));
    };
    std::ranges::for_each(kPoolingFiles, keep);
    std::ranges::for_each(kProcessorFiles, keep);
  }

  void open(const fs::path& given) {
    std::error_code error;
    const bool is_folder = fs::is_directory(given, error);
    if (error)
      fail("cannot read {}: {}. Give a GGUF file, a safetensors folder or a Hugging Face repo id (org/name).",
           given.string(), error.message());
    if (is_folder) return open_folder(given);

    const fs::path folder = given.has_parent_path() ? given.parent_path() : ".";
    const std::string name = given.filename();
    if (name == kConfigFile || std::ranges::count(kSideFiles, name) > 0) return open_folder(folder);
    if (name.ends_with(".safetensors") || names_safetensors_index(name)) {
      read_config(folder, list_folder(folder));
      return open_safetensors(name);
    }
    if (name.ends_with(".json")) {
      fail(
          "{} is not among the files that Stoker reads, and a model's settings are always those in {}. Give "
          "the "
          "model's folder, or one of its weight files.",
          given.string(), kConfigFile);
    }
    open_gguf(given);
  }

  void open_folder(const fs::path& folder) {
    std::set<std::string> names = list_folder(folder);
    const std::vector<std::string> safetensors = names_ending_in(names, ".safetensors");
    const bool is_configured = !safetensors.empty() && names.contains(std::string(kConfigFile));
    if (!is_configured && !has_safetensors_model(names))
      return open_gguf(folder / only_gguf_in(folder, names));

    read_config(folder, std::move(names));
    const std::string weights = default_weights_file(metadata, listing);
    if (!listing.contains(weights)) {
      fail("{} has weights, but not {}. Add that file, or name the weight file to run.", folder.string(),
           excerpt(weights));
    }
    open_safetensors(weights);
  }

  void read_config(const fs::path& folder, std::set<std::string> names) {
    format = Format::kHuggingFace;
    path = folder;
    listing = std::move(names);
    const ModelFile config = open_part(folder / kConfigFile);
    metadata = parse_json_object(config.content(), config.name());
  }

  void open_safetensors(const std::string& weights) {
    for (const std::string& shard : find_shards(path, listing, weights)) add(path / shard, read_safetensors);
  }

  // The named file's own header says whether it is a split. Its name only says where the others are.
  void open_gguf(const fs::path& given) {
    path = given;
    add(given, [&](const ModelFile& file) { return read_gguf(file, metadata); });
    const nlohmann::json count = metadata.value("split.count", nlohmann::json(1));
    if (count == 0 || count == 1) return;  // Merging splits leaves 0.

    const auto split = GgufSplitName::parse(given.string());
    if (!split || count != split->count) {
      fail(
          "{} is one file of a split model, but its name does not say so. Give all files their original "
          "names, NAME-00001-of-0000N.gguf and so on.",
          given.string());
    }
    open_splits(*split);
  }

  void open_splits(const GgufSplitName& split) {
    index_by_name.clear();
    tensors.clear();
    files.clear();
    path = split.sibling(1);
    for (int number = 1; number <= split.count; ++number) {
      nlohmann::json later_metadata;
      nlohmann::json& own = number == 1 ? metadata : later_metadata;
      add(split.sibling(number), [&](const ModelFile& file) {
        std::vector<StoredTensor> own_tensors = read_gguf(file, own);
        if (own["split.no"] != number - 1 || own["split.count"] != split.count) {
          fail("{} is not split number {} of {}. Give all files their original names.", file.name(), number,
               split.count);
        }
        return own_tensors;
      });
    }
    if (!unknown_type_message &&
        metadata.value("split.tensors.count", nlohmann::json(tensors.size())) != tensors.size()) {
      fail(
          "the splits of {} do not belong together: their tensors do not add up. Use the files of one "
          "upload.",
          path.string());
    }
  }

  static ModelFile open_part(const fs::path& part) {
    if (!is_listed(part))
      fail("{} is missing, and the model needs it. Download it into that folder.", part.string());
    return ModelFile(part);
  }

  void add(const fs::path& part,
           const std::function<std::vector<StoredTensor>(const ModelFile&)>& read_header) {
    const ModelFile& file = files.emplace_back(open_part(part));
    std::vector<StoredTensor> added;
    try {
      added = read_header(file);
    } catch (const UnknownTensorType& error) {
      if (!unknown_type_message) unknown_type_message = error.what();
    }
    check_no_overlap(added, file);
    const size_t earlier = tensors.size();
    for (StoredTensor& tensor : added) {
      const auto [entry, is_new] = index_by_name.emplace(tensor.name, tensors.size());
      if (!is_new && entry->second < earlier) {
        fail("{} repeats tensor {} of an earlier file. Use the files of one upload.", file.name(),
             excerpt(tensor.name));
      }
      if (!is_new) file.fail_corrupt(fmt::format("tensor {} appears twice", excerpt(tensor.name)));
      tensors.push_back(std::move(tensor));
    }
  }

  // An unknown scheme explains more than the types that come with it.
  void import_quantized() try {
    ImportedTensors imported =
        format == Format::kGguf
            ? import_gguf(std::move(tensors))
            : import_safetensors(std::move(tensors),
                                 read_quantization_config(metadata, shown_path / kConfigFile));
    tensors = std::move(imported.tensors);
    import_faults = std::move(imported.faults);
    index_by_name.clear();
    for (size_t i = 0; i < tensors.size(); ++i) index_by_name.emplace(tensors[i].name, i);
  } catch (const Error& error) {
    unknown_type_message = error.what();
  }

  void require_known_types() const {
    if (unknown_type_message) throw UnknownTensorType(*unknown_type_message);
  }
};

Checkpoint::Checkpoint(const fs::path& path, const fs::path& shown_path)
    : content_(std::make_shared<Content>(path, shown_path)) {}
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

Checkpoint Checkpoint::with_overrides(std::string_view overrides) const {
  Checkpoint changed(*this);
  if (overrides.empty()) return changed;
  const auto settings = std::make_shared<nlohmann::json>(metadata());
  const auto apply = format() == Format::kGguf ? override_gguf_keys : override_config;
  changed.overridden_keys_ = apply(*settings, parse_overrides(overrides));
  changed.overridden_ = settings;
  return changed;
}

Checkpoint::Format Checkpoint::format() const { return content_->format; }
const fs::path& Checkpoint::path() const { return content_->shown_path; }
const nlohmann::json& Checkpoint::metadata() const { return overridden_ ? *overridden_ : content_->metadata; }
ModelFiles Checkpoint::files() const { return {content_->files.begin(), content_->files.end()}; }
const std::set<std::string>& Checkpoint::folder_listing() const { return content_->listing; }

std::optional<std::string> Checkpoint::read_side_file(std::string_view name) const {
  if (const auto kept = content_->kept_side_files.find(name); kept != content_->kept_side_files.end())
    return without_byte_order_mark(kept->second);
  if (format() == Format::kGguf || !is_listed(content_->path / name)) return std::nullopt;
  return without_byte_order_mark(ModelFile(content_->path / name));
}

std::span<const StoredTensor> Checkpoint::tensors() const {
  content_->require_known_types();
  return content_->tensors;
}

const StoredTensor* Checkpoint::find(std::string_view name) const {
  content_->require_known_types();
  const auto found = content_->index_by_name.find(std::string(name));
  return found == content_->index_by_name.end() ? nullptr : &content_->tensors[found->second];
}

void Checkpoint::require_imported(const std::string& name) const {
  const auto fault = content_->import_faults.find(name);
  if (fault == content_->import_faults.end()) return;
  fail("tensor {} in {} {}. Use another quantisation of the model.", excerpt(name), path().string(),
       fault->second);
}

}  // namespace stoker
