#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/model_file.h"

namespace stoker {

// A Hugging Face folder holds the first, or the second and the shards that it lists.
constexpr std::string_view kSafetensorsFile = "model.safetensors";
constexpr std::string_view kSafetensorsIndex = "model.safetensors.index.json";

// Reads the header of one safetensors file. Throws Error.
std::vector<StoredTensor> read_safetensors(const ModelFile& file);

// The shards' file names, each once, none of which leads out of the folder. Throws Error.
std::vector<std::string> read_safetensors_index(const ModelFile& index);

}  // namespace stoker
