#include "formats/importers.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <optional>
#include <unordered_set>

#include <fmt/format.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "formats/model_file.h"

namespace stoker {
namespace {

using Scheme = QuantizationConfig::Method;

// The height or width of a block of scales, where config.json gives none.
constexpr int64_t kUsualBlock = 128;

constexpr auto kRuntimeScales = std::to_array<std::string_view>(
    {"input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale", "q_scale",
     "k_scale", "v_scale", "kv_scale", "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point",
     "k_proj.k_bias", "v_proj.v_bias"});

bool is_runtime_scale(std::string_view name) {
  return std::ranges::any_of(kRuntimeScales, [&](std::string_view suffix) {
    if (!name.ends_with(suffix)) return false;
    const std::string_view owner = name.substr(0, name.size() - suffix.size());
    return owner.ends_with('.') || owner.ends_with("_proj_");
  });
}

int64_t product_of(std::span<const int64_t> shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

// One weight while it is put together. Its methods throw Error with the end of a sentence about it.
class WeightImport {
 public:
  using Index = std::unordered_map<std::string_view, const StoredTensor*>;

  WeightImport(const Index& index, const QuantizationConfig& config, const StoredTensor& codes,
               std::string name)
      : weight(codes), index_(index), config_(config) {
    weight.name = std::move(name);
  }

  const QuantizationConfig& config() const { return config_; }

  // The tensor named like the weight, with `suffix` added. A suffix with a leading dot replaces ".weight".
  const StoredTensor* find(std::string_view suffix) {
    const std::string stem =
        suffix.starts_with('.') ? weight.name.substr(0, weight.name.rfind('.')) : weight.name;
    const auto found = index_.find(stem + std::string(suffix));
    if (found == index_.end()) return nullptr;
    if (found->second->bytes.empty()) reject(*found->second);
    return parts.emplace_back(found->second);
  }

  const StoredTensor& require(std::string_view suffix) {
    const StoredTensor* part = find(suffix);
    if (part == nullptr) fail("lacks its {} tensor", suffix.substr(1));
    return *part;
  }

  // A matrix, or a stack of them, with `per_element` codes in each element of the file's tensor.
  void set_codes(Packing packing, int per_element) {
    const bool may_stack = packing == Packing::kRows || packing == Packing::kBlocks;
    if (weight.bytes.empty() || weight.shape.size() < 2 || weight.shape.size() > (may_stack ? 3 : 2))
      reject(weight);
    weight.packing = packing;
    weight.shape.back() *= per_element;
  }

  void set_type(DType type) {
    if (weight.columns() % info(type).block_length != 0) {
      fail("has rows of {} numbers, but those of {} must be a multiple of {}", weight.columns(),
           info(type).name, info(type).block_length);
    }
    weight.type = type;
  }

  // `shape` is that of `values` if they lay row by row.
  BlockValues by_block(const StoredTensor& values, std::span<const int64_t> shape) const {
    const int64_t rows = weight.shape.end()[-2];
    const int64_t stack = weight.shape.size() == 3 ? weight.shape.front() : 1;
    if (product_of(shape) == 1) return {values.type, values.bytes, stack * rows, weight.columns()};
    if (weight.shape.size() == 3) {
      if (shape.front() != stack) reject(values);
      shape = shape.subspan(1);
    }
    const int64_t down = shape.empty() ? 1 : shape.front();
    const int64_t across = product_of(shape.subspan(std::min<size_t>(1, shape.size())));
    const BlockValues grid{values.type, values.bytes, block_length(rows, down, config_.block_rows),
                           block_length(weight.columns(), across, config_.block_columns)};
    if (grid.block_rows == 0 || grid.block_columns == 0 || (stack > 1 && rows % grid.block_rows != 0))
      reject(values);
    return grid;
  }

  void set_float_scales(const StoredTensor& scales, std::span<const int64_t> shape) {
    if (!is_plain_float(scales.type) && scales.type != DType::kF8E8M0) reject(scales);
    weight.scales = by_block(scales, shape);
    const int64_t group = weight.scales.block_columns;
    if (group % 32 != 0 && group != weight.columns())
      fail("has groups of {} numbers, which is no multiple of 32", group);
  }

  void set_factors(const StoredTensor& factors) {
    const int64_t count = product_of(factors.shape);
    const bool is_one_each = weight.shape.size() == 3 && count == weight.shape.front();
    if (!is_plain_float(factors.type) || (count != 1 && !is_one_each)) reject(factors);
    weight.factors = by_block(factors, {&count, 1});
  }

  // Blocks of 128 where no group ends inside one.
  void set_integer_type(int bits) {
    const bool is_long = (weight.scales.block_columns | weight.columns()) % 128 == 0;
    set_type(bits == 4 ? (is_long ? DType::kInt4G128 : DType::kInt4G32)
                       : (is_long ? DType::kInt8G128 : DType::kInt8G32));
  }

  [[noreturn]] static void reject(const StoredTensor& part) {
    fail("is quantised in a way that Stoker does not implement: {} is {} of shape [{}]", excerpt(part.name),
         info(part.type).name, excerpt(fmt::to_string(fmt::join(part.shape, ", "))));
  }

  StoredTensor weight;
  std::vector<const StoredTensor*> parts;  // Those that it has taken in, beside the codes.

 private:
  // That of each of `count` blocks which cover `total`, or 0.
  static int64_t block_length(int64_t total, int64_t count, const std::vector<int64_t>& stated) {
    if (count == 1) return total;
    const auto covers = [&](int64_t length) { return divide_up(total, length) == count; };
    if (const auto found = std::ranges::find_if(stated, covers); found != stated.end()) return *found;
    if (stated.empty() && covers(kUsualBlock)) return kUsualBlock;
    return total % count == 0 ? total / count : 0;
  }

  const Index& index_;
  const QuantizationConfig& config_;
};

// Despite its name, `_scale_inv` multiplies.
void import_fp8(WeightImport& job) {
  const StoredTensor* scales = job.find("_scale_inv");
  if (scales == nullptr) scales = job.find("_scale");
  // A table in shards has one scale for all of them, which is its model's to read.
  const bool is_table = job.weight.name.find("ngram_embedding.") != std::string::npos;
  const bool needs_scales = job.config().method != Scheme::kNone && !is_table;
  if (scales == nullptr && needs_scales) fail("lacks its scale tensor");
  if (scales == nullptr) return;
  job.set_codes(Packing::kRows, 1);
  job.set_float_scales(*scales, scales->shape);
  job.weight.has_fp8_activations =
      job.config().has_fp8_activations ||
      (job.config().method != Scheme::kCompressedTensors && job.find(".input_scale") != nullptr);
  if (job.config().method == Scheme::kCompressedTensors) job.find("_zero_point");  // Old ones store zeros.
}

// ModelOpt multiplies by its second scale, and compressed-tensors divides by its own.
void import_fp4(WeightImport& job, const StoredTensor& scales) {
  const bool is_nvfp4 = scales.type == DType::kF8E4M3;
  if (!is_nvfp4 && scales.type != DType::kU8 && scales.type != DType::kF8E8M0) WeightImport::reject(scales);
  StoredTensor& weight = job.weight;
  job.set_codes(Packing::kRows, 2);
  job.set_type(is_nvfp4 ? DType::kNVFP4 : DType::kMXFP4);
  const int group = is_nvfp4 ? 16 : 32;
  std::vector<int64_t> shape = weight.shape;
  shape.back() /= group;
  if (scales.shape != shape) WeightImport::reject(scales);
  weight.scales = {is_nvfp4 ? DType::kF8E4M3 : DType::kF8E8M0, scales.bytes, 1, group};
  if (!is_nvfp4) return;
  const StoredTensor* divisor = job.find("_global_scale");
  weight.factors_divide = divisor != nullptr;
  job.set_factors(divisor != nullptr ? *divisor : job.require("_scale_2"));
}

// gpt-oss gives each block of 32 a dimension of its own.
void import_mxfp4_blocks(WeightImport& job) {
  std::vector<int64_t>& shape = job.weight.shape;
  if (shape.size() < 3 || shape.back() != 16) WeightImport::reject(job.weight);
  shape.pop_back();
  shape.back() *= 16;
  import_fp4(job, job.require("_scales"));
}

// The file's weight_shape would tell, but it is no part of the header.
int packed_bits(const WeightImport& job, const StoredTensor& scales) {
  std::optional<int> found;
  for (const auto [bits, group] : job.config().integers) {
    const int64_t columns = job.weight.columns() * (32 / bits);
    if (scales.columns() != (group == 0 ? 1 : divide_up(columns, group))) continue;
    if (found && found != bits) fail("may have 4 or 8 bits by its shape, and config_groups has both");
    found = bits;
  }
  if (!found) fail("fits none of the config_groups");
  return *found;
}

void import_compressed_integers(WeightImport& job) {
  StoredTensor& weight = job.weight;
  const StoredTensor& scales = job.require("_scale");
  const bool is_packed = weight.type == DType::kI32;
  const int bits = is_packed ? packed_bits(job, scales) : 8;
  job.set_codes(is_packed ? Packing::kRows : Packing::kSignedRows, is_packed ? 32 / bits : 1);
  job.set_float_scales(scales, scales.shape);
  job.set_integer_type(bits);
  job.find("_shape");
  if (job.find("_g_idx") != nullptr)
    fail("has its groups in act-order (weight_g_idx), which Stoker does not implement");
  const bool needs_zeros = job.config().symmetry == QuantizationConfig::Symmetry::kAsymmetric;
  const StoredTensor* zeros = needs_zeros ? &job.require("_zero_point") : job.find("_zero_point");
  if (zeros == nullptr) return;
  const std::vector<int64_t> words{divide_up(weight.rows(), 32 / bits),
                                   divide_up(weight.columns(), weight.scales.block_columns)};
  const bool fits = zeros->type == DType::kI8 ? product_of(zeros->shape) == product_of(scales.shape)
                                              : zeros->type == DType::kI32 && zeros->shape == words &&
                                                    weight.scales.block_rows == 1;
  if (!fits || weight.shape.size() != 2) WeightImport::reject(*zeros);
  weight.zeros = {zeros->type, zeros->bytes, weight.scales.block_rows, weight.scales.block_columns};
}

// Whether GPTQ's g_idx contradicts a config that denies act-order. A copy of the headers alone has zeros.
bool shows_act_order(const StoredTensor& groups, int64_t group) {
  if (groups.type != DType::kI32) return true;
  StoredTensor start = groups;
  start.bytes = groups.bytes.first(std::min<size_t>(groups.bytes.size(), 4096));
  const std::vector<int64_t> indices = read_integers(start);
  if (std::ranges::count(indices, 0) == std::ssize(indices)) return false;
  int64_t column = 0;
  return !std::ranges::all_of(indices, [&](int64_t index) { return index == column++ / group; });
}

// AWQ and GPTQ, whose tensors all have the outputs as their last dimension.
void import_transposed_integers(WeightImport& job) {
  const Scheme method = job.config().method;
  if (method < Scheme::kAwq)
    fail("is packed as by AWQ or GPTQ, but config.json has no {} that says which", kQuantizationKey);
  StoredTensor& weight = job.weight;
  const StoredTensor& scales = job.require(".scales");
  const StoredTensor& zeros = job.require(".qzeros");
  if (scales.shape.size() != 2) WeightImport::reject(scales);
  const int64_t outputs = scales.columns();
  const int per_word = method == Scheme::kAwq || zeros.columns() * 8 == outputs ? 8 : 4;
  if (zeros.type != DType::kI32 || outputs % per_word != 0 ||
      zeros.shape != std::vector{scales.rows(), outputs / per_word})
    WeightImport::reject(zeros);
  const bool is_awq = method == Scheme::kAwq;
  if (weight.type != DType::kI32 || weight.shape.size() != 2 ||
      weight.columns() != (is_awq ? outputs / 8 : outputs))
    WeightImport::reject(weight);

  weight.shape = {outputs, weight.rows()};
  job.set_codes(is_awq                    ? Packing::kAwq
                : method == Scheme::kGptq ? Packing::kGptq
                                          : Packing::kGptqV2,
                is_awq ? 1 : per_word);
  job.set_float_scales(scales, std::array{outputs, scales.rows()});
  job.set_integer_type(32 / per_word);
  // Symmetric GPTQ has its zero point in the middle. Published files store that as either version does,
  // whichever they claim to be, since vLLM does not read it.
  if (job.config().symmetry != QuantizationConfig::Symmetry::kSymmetric)
    weight.zeros = {zeros.type, zeros.bytes, 1, weight.scales.block_columns};
  // Experts are too many to read something of each before the start.
  const StoredTensor* groups = job.find(".g_idx");
  if (groups != nullptr && weight.name.find(".experts.") == std::string::npos &&
      shows_act_order(*groups, weight.scales.block_columns))
    fail("has its groups in act-order (g_idx), which Stoker does not implement");
}

void import_gguf_scale(WeightImport& job) {
  const StoredTensor* scale = job.find(".scale");
  StoredTensor& weight = job.weight;
  weight.has_fp8_activations = weight.type == DType::kF8E4M3 && job.find(".input_scale") != nullptr;
  if (scale == nullptr) return;
  job.set_codes(Packing::kBlocks, 1);
  job.set_factors(*scale);
  if (weight.type == DType::kF8E4M3) std::swap(weight.scales, weight.factors);
}

// How to import the weight whose codes a tensor holds.
struct Importer {
  void (*run)(WeightImport&) = nullptr;  // Null if it holds none.
  std::string name;
};

Importer safetensors_importer(const StoredTensor& tensor, const QuantizationConfig& config) {
  const std::string& name = tensor.name;
  const auto without = [&](std::string_view suffix) { return name.substr(0, name.size() - suffix.size()); };
  if (name.ends_with(".qweight")) return {import_transposed_integers, without("qweight") + "weight"};
  if (tensor.type == DType::kU8 && name.ends_with("_blocks"))
    return {import_mxfp4_blocks, without("_blocks")};
  if (tensor.type == DType::kF8E4M3 && !name.ends_with("_scale") && !name.ends_with("_zero_point"))
    return {import_fp8, name};

  const bool is_packed = name.ends_with(".weight_packed");
  if (!is_packed && !name.ends_with(".weight")) return {};
  const std::string weight = is_packed ? without("_packed") : name;
  if (tensor.type == DType::kU8)
    return {[](WeightImport& job) { import_fp4(job, job.require("_scale")); }, weight};
  if (config.method == Scheme::kCompressedTensors && tensor.type == (is_packed ? DType::kI32 : DType::kI8))
    return {import_compressed_integers, weight};
  return {};
}

template <typename Choose>
ImportedTensors import_all(std::vector<StoredTensor> tensors, const QuantizationConfig& config,
                           const Choose& choose) {
  WeightImport::Index index;
  for (const StoredTensor& tensor : tensors) index.emplace(tensor.name, &tensor);
  ImportedTensors result;
  std::unordered_map<const StoredTensor*, StoredTensor> weights;  // By their codes.
  std::unordered_set<const StoredTensor*> taken_in;
  for (const StoredTensor& tensor : tensors) {
    const Importer importer = choose(tensor);
    if (importer.run == nullptr) continue;
    try {
      if (importer.name != tensor.name && index.contains(importer.name))
        fail("is there twice, once as {}", excerpt(tensor.name));
      WeightImport job(index, config, tensor, importer.name);
      importer.run(job);
      taken_in.insert(job.parts.begin(), job.parts.end());
      weights.emplace(&tensor, std::move(job.weight));
    } catch (const Error& error) {
      result.faults.emplace(importer.name, error.what());
    }
  }
  // In a plain model, tensors of such names would be its own.
  const bool is_quantized = !weights.empty();
  for (StoredTensor& tensor : tensors) {
    if (taken_in.contains(&tensor) || (is_quantized && is_runtime_scale(tensor.name))) continue;
    const auto weight = weights.find(&tensor);
    result.tensors.push_back(std::move(weight == weights.end() ? tensor : weight->second));
  }
  return result;
}

}  // namespace

ImportedTensors import_safetensors(std::vector<StoredTensor> tensors, const QuantizationConfig& config) {
  return import_all(std::move(tensors), config,
                    [&](const StoredTensor& tensor) { return safetensors_importer(tensor, config); });
}

ImportedTensors import_gguf(std::vector<StoredTensor> tensors) {
  return import_all(std::move(tensors), {}, [](const StoredTensor& tensor) {
    const bool is_scaled =
        (tensor.type == DType::kNVFP4 || tensor.type == DType::kF8E4M3) && tensor.name.ends_with(".weight");
    return is_scaled ? Importer{import_gguf_scale, tensor.name} : Importer{};
  });
}

}  // namespace stoker
