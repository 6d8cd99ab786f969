#include "formats/quantization_config.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/model_file.h"

namespace stoker {
namespace {

using Method = QuantizationConfig::Method;
using Symmetry = QuantizationConfig::Symmetry;
using Choices = std::initializer_list<std::string_view>;

// One object within quantization_config. Keys that it is not asked for are the makers' notes on calibration.
class SchemeOptions {
 public:
  SchemeOptions(const nlohmann::json& object, const std::string& file, std::string path)
      : object_(object), file_(file), path_(std::move(path)) {}

  const nlohmann::json& json() const { return object_; }

  const nlohmann::json& operator[](std::string_view key) const {
    static const nlohmann::json kAbsent;
    const auto found = object_.find(key);
    return found == object_.end() ? kAbsent : *found;
  }

  SchemeOptions inner(std::string_view key) const {
    if (!(*this)[key].is_object() && is_on(key)) refuse(key, "an object");
    return {(*this)[key], file_, fmt::format("{}.{}", path_, key)};
  }

  bool is_on(std::string_view key) const {
    const nlohmann::json& value = (*this)[key];
    return !value.empty() && value != false && value != 0;
  }

  // Any value, in lower case and without quotes.
  std::string text(std::string_view key) const {
    const nlohmann::json& value = (*this)[key];
    std::string shown = value.is_string()       ? value.get<std::string>()
                        : value.is_null()       ? ""
                        : value.is_structured() ? "..."
                                                : value.dump();
    std::ranges::transform(shown, shown.begin(), [](unsigned char c) { return std::tolower(c); });
    return shown;
  }

  // The first choice is the default.
  std::string one_of(std::string_view key, Choices choices) const {
    std::string value = (*this)[key].is_null() ? std::string(*choices.begin()) : text(key);
    if (std::ranges::count(choices, value) == 0) refuse(key, fmt::to_string(fmt::join(choices, ", ")));
    return value;
  }

  void require_off(Choices keys) const {
    for (const std::string_view key : keys) {
      if (is_on(key)) refuse(key, "models without it");
    }
  }

  [[noreturn]] void refuse(std::string_view key, std::string_view implemented) const {
    fail(
        "{} sets {}.{} to {}, which Stoker does not implement. It runs {}. Use another quantisation of the "
        "model.",
        file_, excerpt(path_), excerpt(key), (*this)[key].is_null() ? "nothing" : excerpt(text(key)),
        implemented);
  }

 private:
  const nlohmann::json& object_;
  const std::string& file_;
  std::string path_;
};

// 0 unless it is a positive integer.
int64_t length_in(const nlohmann::json& value) {
  return value.is_number_integer() && value > 0 && value <= INT32_MAX ? value.get<int64_t>() : 0;
}

void read_block(const SchemeOptions& options, std::string_view key, QuantizationConfig& config) {
  const nlohmann::json& block = options[key];
  if (block.is_null()) return;
  if (!block.is_array() || block.size() != 2 || length_in(block[0]) == 0 || length_in(block[1]) == 0)
    options.refuse(key, "blocks given as a height and a width");
  config.block_rows.push_back(length_in(block[0]));
  config.block_columns.push_back(length_in(block[1]));
}

int64_t read_group(const SchemeOptions& options, QuantizationConfig& config) {
  const int64_t group = length_in(options["group_size"]);
  if (group % 32 != 0) options.refuse("group_size", "multiples of 32, and whole rows");
  if (group > 0) config.block_columns.push_back(group);
  return group;
}

void read_fp8(const SchemeOptions& options, QuantizationConfig& config) {
  config.method = Method::kFp8;
  config.has_fp8_activations = true;
  options.one_of("fmt", {"e4m3"});
  options.one_of("expert_dtype", {"fp8"});
  read_block(options, "weight_block_size", config);
}

void read_modelopt(const SchemeOptions& options, QuantizationConfig& config) {
  const auto algorithm_of = [](const SchemeOptions& own) {
    return own.one_of("quant_algo",
                      {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "fp8_block_scales", "nvfp4",
                       "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "mixed_precision"});
  };
  config.method = Method::kModelOpt;
  config.has_fp8_activations = algorithm_of(options) == "fp8_per_channel_per_token";
  const SchemeOptions layers = options.inner("quantized_layers");
  if (!layers.json().is_object()) return;
  for (const auto& [name, layer] : layers.json().items()) algorithm_of(layers.inner(name));
}

// Returns whether they are FP8.
bool read_compressed_weights(const SchemeOptions& weights, QuantizationConfig& config) {
  const bool is_float = weights.one_of("type", {"int", "float"}) == "float";
  const int bits = weights.one_of("num_bits", {"8", "4"}) == "4" ? 4 : 8;
  weights.one_of("strategy", {"tensor", "channel", "group", "block", "tensor_group"});
  if (weights.is_on("actorder")) weights.one_of("actorder", {"weight", "static"});
  weights.require_off({"sub_block_structure"});
  if (is_float) weights.one_of("symmetric", {"true"});
  if (is_float && bits == 4) return false;

  read_block(weights, "block_structure", config);
  const QuantizationConfig::Integers integers{bits, read_group(weights, config)};
  if (is_float) return true;
  const Symmetry symmetry = weights["symmetric"] == false ? Symmetry::kAsymmetric : Symmetry::kSymmetric;
  const bool all_agree = config.integers.empty() || config.symmetry == symmetry;
  config.symmetry = all_agree ? symmetry : Symmetry::kUnstatedOrMixed;
  if (std::ranges::count(config.integers, integers) == 0) config.integers.push_back(integers);
  return false;
}

void read_compressed_tensors(const SchemeOptions& options, QuantizationConfig& config) {
  const Choices formats = {
      "pack-quantized",       "int-quantized",        "float-quantized", "naive-quantized",
      "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"};
  config.method = Method::kCompressedTensors;
  config.has_fp8_activations = true;
  options.one_of("format", formats);
  options.require_off({"transform_config", "moe_sparsity_config"});
  options.inner("sparsity_config").one_of("format", {"dense"});
  const SchemeOptions groups = options.inner("config_groups");
  if (!groups.json().is_object()) return;
  for (const auto& [name, ignored] : groups.json().items()) {
    const SchemeOptions group = groups.inner(name);
    group.one_of("format", formats);
    if (!group.is_on("weights") || !read_compressed_weights(group.inner("weights"), config)) continue;
    config.has_fp8_activations &= group.inner("input_activations").text("type") == "float";
  }
}

void read_awq(const SchemeOptions& options, QuantizationConfig& config) {
  config.method = Method::kAwq;
  options.one_of("bits", {"4"});
  options.one_of("version", {"gemm"});
  options.one_of("format", {"gemm"});
  if (options.text("backend") == "llm-awq") options.refuse("backend", "AutoAWQ's layout");
  read_group(options, config);
}

// With act-order, a group's columns lie all over the row, unless the groups were fixed beforehand.
void read_gptq_options(const SchemeOptions& options, QuantizationConfig& config) {
  options.one_of("bits", {"4", "8"});
  const bool has_groups = read_group(options, config) > 0 || options["group_size"].is_null();
  if (options.is_on("desc_act") && has_groups && !options.is_on("static_groups"))
    options.refuse("desc_act", "GPTQ without act-order, or with static_groups");
}

void read_gptq(const SchemeOptions& options, QuantizationConfig& config) {
  const std::string_view key = options["checkpoint_format"].is_null() ? "format" : "checkpoint_format";
  config.method = options.one_of(key, {"gptq", "gptq_v2"}) == "gptq" ? Method::kGptq : Method::kGptqV2;
  options.one_of("pack_dtype", {"int32"});
  options.require_off({"is_marlin_format", "adapter"});
  read_gptq_options(options, config);
  if (options["sym"] == true) config.symmetry = Symmetry::kSymmetric;
  const SchemeOptions exceptions = options.inner("dynamic");
  if (!exceptions.json().is_object()) return;
  for (const auto& [pattern, ignored] : exceptions.json().items()) {
    const SchemeOptions exception = exceptions.inner(pattern);
    read_gptq_options(exception, config);
    if (exception["sym"] == false) config.symmetry = Symmetry::kUnstatedOrMixed;
  }
}

// AutoRound is a way to round. It stores the result as one of the others does.
void read_auto_round(const SchemeOptions& options, QuantizationConfig& config) {
  const Choices packings = {"auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:gptqmodel",
                            "auto_round"};
  if (options["packing_format"].is_null())
    options.refuse("packing_format", fmt::to_string(fmt::join(packings, ", ")));
  options.one_of("data_type", {"int"});
  const std::string packing = options.one_of("packing_format", packings);
  if (packing.ends_with("auto_awq")) return read_awq(options, config);
  read_gptq(options, config);
  if (!packing.ends_with("auto_gptq")) config.method = Method::kGptqV2;
  const auto is_asymmetric = [](const nlohmann::json& layer) {
    return layer.contains("sym") && layer["sym"] == false;
  };
  if (std::ranges::any_of(options["extra_config"], is_asymmetric))
    config.symmetry = Symmetry::kUnstatedOrMixed;
}

}  // namespace

QuantizationConfig read_quantization_config(const nlohmann::json& config, const std::string& file) {
  const SchemeOptions outer(config, file, "config");
  const SchemeOptions text(outer["text_config"], file, "text_config");
  const SchemeOptions options((outer.is_on(kQuantizationKey) ? outer : text)[kQuantizationKey], file,
                              std::string(kQuantizationKey));
  QuantizationConfig result;
  if (options.json().empty() || options.json() == false) return result;

  const std::string method = options.text("quant_method");
  if (method == "fp8" || method == "fbgemm_fp8") {
    read_fp8(options, result);
  } else if (method.starts_with("modelopt") || (method.empty() && options.is_on("quant_algo"))) {
    read_modelopt(options, result);
  } else if (method == "compressed-tensors") {
    read_compressed_tensors(options, result);
  } else if (method == "mxfp4") {
    result.method = Method::kMxfp4;
  } else if (method == "awq") {
    read_awq(options, result);
  } else if (method == "gptq") {
    read_gptq(options, result);
  } else if (method == "auto-round") {
    read_auto_round(options, result);
  } else {
    options.refuse("quant_method", "fp8, modelopt, compressed-tensors, mxfp4, awq, gptq, auto-round");
  }
  return result;
}

}  // namespace stoker
