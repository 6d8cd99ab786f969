#include "formats/model_folder.h"

#include <algorithm>
#include <array>
#include <cctype>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/model_file.h"
#include "formats/safetensors.h"

namespace stoker {
namespace {

struct UnsupportedSideFile {
  std::string_view part_of_name;
  std::string_view meaning;
  bool only_if_plain = false;
};

constexpr std::string_view kShouldBeQuantized = "are quantised in a way that their types do not show";

constexpr auto kUnsupportedSideFiles = std::to_array<UnsupportedSideFile>({
    {"hadamard", "are rotated by a Hadamard transform"},
    {"rotation", "are rotated"},
    {"adapter_config", "go with a PEFT adapter"},
    {"adapter_model", "go with a PEFT adapter"},
    {"quant_config", kShouldBeQuantized, true},  // Also ModelOpt's hf_quant_config.json.
    {"quantize_config", kShouldBeQuantized, true},
    {"quantization_config", kShouldBeQuantized, true},
});

bool holds_data(std::string_view name) {
  constexpr auto kExtensions = std::to_array<std::string_view>(
      {".json", ".yaml", ".yml", ".safetensors", ".bin", ".pt", ".pth", ".npy", ".npz"});
  return std::ranges::any_of(kExtensions,
                             [&](std::string_view extension) { return name.ends_with(extension); });
}

}  // namespace

void refuse_unsupported_side_files(std::string_view owner, const std::set<std::string>& files,
                                   bool are_weights_plain) {
  for (const std::string& file : files) {
    std::string name = file;
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    if (!holds_data(name) || file.starts_with('.') || file.find('/') != std::string::npos) continue;
    for (const auto& [part_of_name, meaning, only_if_plain] : kUnsupportedSideFiles) {
      if (name.find(part_of_name) == std::string::npos || (only_if_plain && !are_weights_plain)) continue;
      fail(
          "{} has {}, so its weights {}, which Stoker does not implement. Use a plain or merged model. If "
          "the file "
          "is only a leftover, use a folder without it.",
          owner, excerpt(file), meaning);
    }
  }
}

// A variant's index has a name such as model.safetensors.index.fp16.json.
bool names_safetensors_index(std::string_view name) {
  return name.ends_with(".json") && name.find(".safetensors.index.") != std::string_view::npos &&
         !name.starts_with('.');
}

std::string default_weights_file(const nlohmann::json& config, const std::set<std::string>& files) {
  const nlohmann::json stated = config.value("transformers_weights", nlohmann::json());
  if (stated.is_null()) {
    return std::string(files.contains(std::string(kSafetensorsFile)) ? kSafetensorsFile : kSafetensorsIndex);
  }
  std::string name = stated.is_string() ? stated.get<std::string>() : "";
  if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos ||
      !(name.ends_with(".safetensors") || names_safetensors_index(name))) {
    fail("transformers_weights in {} must name a safetensors file or index in its own folder. Correct it.",
         kConfigFile);
  }
  return name;
}

bool has_safetensors_model(const std::set<std::string>& files) {
  return files.contains(std::string(kSafetensorsFile)) || files.contains(std::string(kSafetensorsIndex));
}

std::set<std::string> list_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error))
    names.insert(entry.path().filename());
  if (error) fail("cannot read the folder {}: {}.", folder.string(), error.message());
  return names;
}

std::vector<std::string> find_shards(const std::filesystem::path& folder, const std::set<std::string>& files,
                                     const std::string& weights) {
  if (names_safetensors_index(weights)) return read_safetensors_index(ModelFile(folder / weights));
  if (weights == kSafetensorsFile) return {weights};
  for (const std::string& file : files) {
    if (!names_safetensors_index(file)) continue;
    std::vector<std::string> shards = read_safetensors_index(ModelFile(folder / file));
    if (std::ranges::count(shards, weights) > 0) return shards;
  }
  return {weights};
}

}  // namespace stoker
