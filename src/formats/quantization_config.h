#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace stoker {

constexpr std::string_view kQuantizationKey = "quantization_config";

// What config.json says about quantised weights that their own types and shapes do not.
struct QuantizationConfig {
  enum class Method { kNone, kFp8, kMxfp4, kModelOpt, kCompressedTensors, kAwq, kGptq, kGptqV2 };

  struct Integers {
    int bits;
    int64_t group;  // Columns that share a scale; 0 for whole rows.

    bool operator==(const Integers&) const = default;
  };

  enum class Symmetry { kUnstatedOrMixed, kSymmetric, kAsymmetric };

  Method method = Method::kNone;
  Symmetry symmetry = Symmetry::kUnstatedOrMixed;  // Of all integer weights.
  bool has_fp8_activations = false;
  std::vector<Integers> integers;  // Each kind that compressed-tensors may have packed.

  // Shapes alone do not tell a block's size where the last one is cut short.
  std::vector<int64_t> block_rows;
  std::vector<int64_t> block_columns;
};

// Throws Error, naming the method or the option, for what Stoker does not implement. `file` is for messages.
QuantizationConfig read_quantization_config(const nlohmann::json& config, const std::string& file);

}  // namespace stoker
