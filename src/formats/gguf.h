#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "formats/model_file.h"

namespace stoker {

// Reads the header of one GGUF file, of version 2 or 3, into `metadata` and the result. Throws Error.
std::vector<StoredTensor> read_gguf(const ModelFile& file, nlohmann::json& metadata);

// The name of one file of a split model: "STEM-00002-of-00003.gguf".
struct GgufSplitName {
  std::string stem;
  int number = 0;  // From 1.
  int count = 0;

  static std::optional<GgufSplitName> parse(std::string_view name);
  std::string sibling(int sibling_number) const;
};

// Whether a model starts with this file: it is neither a later split nor a companion, such as a vision
// projector.
bool names_gguf_model(std::string_view path);

}  // namespace stoker
