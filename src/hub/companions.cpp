#include "hub/companions.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <functional>
#include <tuple>

#include "formats/gguf_names.h"
#include "formats/model_folder.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

// A file's name, taken apart: "MTP/mtp-Owl-7B-shared-Q8_0.gguf" is a head for "owl 7b" with 8 bits a weight.
struct GgufFileName {
  std::vector<std::string> model;
  int bits = 8;  // What publishers choose for a file without a tag.
  bool is_head = false;
  bool is_projector = false;
  bool is_shared = false;  // It has no copy of the model's embedding and output matrix.

  explicit GgufFileName(const std::string& file)
      : model(words_of_name(gguf_stem(fs::path(file).filename().string()))) {
    is_head = starts_gguf(file) && !fs::path(file).filename().string().starts_with('.') && !model.empty() &&
              model.front() == "mtp";
    is_projector = starts_gguf(file) && !fs::path(file).filename().string().starts_with('.') &&
                   std::ranges::count(model, "mmproj") > 0;
    if (is_projector)
      std::erase_if(model, [](const std::string& word) { return word == "mmproj" || word == "model"; });
    is_shared = std::ranges::count(model, "shared") > 0;
    const auto tag = std::ranges::find_if(model, mentions_quantisation);
    for (auto word = tag; word != model.end(); ++word) {
      if (!mentions_quantisation(*word)) continue;
      std::from_chars(word->data() + word->find_first_of("0123456789"), word->data() + word->size(), bits);
    }
    model.erase(tag, model.end());
    // "UD" and "i1" say how a file was quantised.
    std::erase_if(model, [](const std::string& word) {
      return word == "mtp" || word == "shared" || word == "ud" || word == "i1";
    });
  }
};

// A head's precision changes how many drafts are accepted, never the text. Below 4 bits it saves little
// memory, and above 8 it gains nothing. Between them it follows the model, which the user chose for the room.
void sort_by_suitability(std::vector<std::string>& heads, const GgufFileName& model) {
  const int wanted_bits = std::clamp(model.bits, 4, 8);
  std::ranges::stable_sort(heads, {}, [&](const std::string& file) {
    const GgufFileName head(file);
    return std::tuple(head.bits < 4, std::abs(head.bits - wanted_bits), !head.is_shared, -head.bits);
  });
}

std::vector<std::string> draft_heads_among(const std::set<std::string>& files, const GgufFileName& model,
                                           bool must_bear_name) {
  std::vector<std::string> heads;
  if (model.is_head) return heads;
  std::ranges::copy_if(files, std::back_inserter(heads), [&](const std::string& file) {
    const GgufFileName name(file);
    return name.is_head && (!must_bear_name || (!name.model.empty() && name.model == model.model));
  });
  sort_by_suitability(heads, model);
  return heads;
}

bool is_only_model(const GgufFileName& name, const std::set<std::string>& listing) {
  return std::ranges::all_of(gguf_models_among(listing), [&](const std::string& other) {
    return GgufFileName(other).model == name.model;
  });
}

// The GGUF file that a path stands for. Not canonical: in the hub's cache, a file is a link to a blob.
std::optional<fs::path> local_gguf(const fs::path& model) {
  fs::path file = fs::absolute(model);
  if (fs::is_directory(file)) {
    const std::set<std::string> listing = list_folder(file);
    const std::vector<std::string> models = gguf_models_among(listing);
    if (has_safetensors_model(listing) || models.size() != 1) return std::nullopt;
    file /= models.front();
  }
  return file.extension() == ".gguf" ? std::optional(file) : std::nullopt;
}

std::set<std::string> files_in(const std::vector<fs::path>& folders) {
  std::set<std::string> files;
  for (const fs::path& folder : folders) {
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(folder, absent)) {
      if (entry.is_regular_file(absent)) files.insert(entry.path());
    }
  }
  return files;
}

// Those that bear the model's name, or else those that `takes_other` accepts. An encoder is small and loses
// much to quantisation, so 16 bits come first.
std::vector<std::string> projectors_among(const std::set<std::string>& files, const GgufFileName& model,
                                          const std::function<bool(const GgufFileName&)>& takes_other) {
  std::vector<std::string> named;
  std::vector<std::string> others;
  for (const std::string& file : files) {
    const GgufFileName name(file);
    if (!name.is_projector) continue;
    if (!name.model.empty() && name.model == model.model) named.push_back(file);
    if (takes_other(name)) others.push_back(file);
  }
  std::vector<std::string> projectors = named.empty() ? others : named;
  std::ranges::stable_sort(projectors, {},
                           [](const std::string& file) { return std::abs(GgufFileName(file).bits - 16); });
  return projectors;
}

}  // namespace

std::vector<std::string> draft_heads_in_repository(const std::string& model,
                                                   const std::set<std::string>& listing) {
  if (!starts_gguf(model)) return {};
  const GgufFileName name(model);
  std::vector<std::string> heads = draft_heads_among(listing, name, /*must_bear_name=*/true);
  if (heads.empty() && is_only_model(name, listing))
    return draft_heads_among(listing, name, /*must_bear_name=*/false);
  return heads;
}

std::optional<fs::path> find_local_draft_head(const fs::path& model) {
  const std::optional<fs::path> file = local_gguf(model);
  if (!file) return std::nullopt;
  // Repositories keep each split model in a folder of its own, beside the folder of heads.
  const fs::path folder = file->parent_path();
  const std::vector<std::string> heads =
      draft_heads_among(files_in({folder, folder / "MTP", folder / ".." / "MTP"}), GgufFileName(*file),
                        /*must_bear_name=*/true);
  if (heads.empty()) return std::nullopt;
  return heads.front();
}

std::vector<std::string> projectors_in_repository(const std::string& model,
                                                  const std::set<std::string>& listing) {
  if (!starts_gguf(model)) return {};
  const GgufFileName name(model);
  const bool is_alone = is_only_model(name, listing);
  return projectors_among(listing, name, [&](const GgufFileName& /*other*/) { return is_alone; });
}

// Users keep the files of many repositories in one folder, and another model's encoder of the same width
// would load and see nonsense. So one without a name is taken only beside a single model.
std::optional<fs::path> find_local_projector(const fs::path& model) {
  const std::optional<fs::path> file = local_gguf(model);
  if (!file) return std::nullopt;
  const GgufFileName name(*file);
  const fs::path folder = file->parent_path();
  const bool is_in_own_folder =
      GgufSplitName::parse(file->string()) && mentions_quantisation(folder.filename().string());
  const std::set<std::string> nearby = files_in({folder, is_in_own_folder ? folder.parent_path() : folder});
  const bool is_alone = is_only_model(name, nearby);
  const std::vector<std::string> projectors = projectors_among(
      nearby, name, [&](const GgufFileName& other) { return is_alone && other.model.empty(); });
  if (projectors.empty()) return std::nullopt;
  return projectors.front();
}

}  // namespace stoker
