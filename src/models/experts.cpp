#include "models/experts.h"

#include <memory>
#include <utility>

#include <fmt/core.h>

#include "base/error.h"
#include "formats/assembly.h"
#include "models/decoder.h"

namespace stoker {
namespace {

constexpr std::string_view kFusedInGguf = "ffn_gate_up_exps.weight";
constexpr std::string_view kDownInGguf = "ffn_down_exps.weight";

// Some rows of one expert in a tensor of [experts, rows, columns].
StoredTensor slice_of(const StoredTensor& stack, int expert, int64_t first_row, int64_t rows) {
  return stack.slice(expert * stack.shape[1] + first_row, rows);
}

void require_same_type(const StoredTensor& first, const StoredTensor& other) {
  const IndexRange columns{0, static_cast<int>(first.columns())};
  if (assembled_type(other, columns) == assembled_type(first, columns)) return;
  fail(
      "tensor {} is stored as {} and tensor {} as {}, but the experts of a layer must be alike. Use another "
      "quantisation of the model.",
      first.name, info(first.type).name, other.name, info(other.type).name);
}

}  // namespace

ExpertsReader::ExpertsReader(ModelSource& source, int width, int hidden, bool normalizes, ExpertNames names)
    : source_(source), width_(width), hidden_(hidden), normalizes_(normalizes), names_(names) {
  Settings& settings = source.settings();
  // transformers takes either name for either family.
  const std::string_view count_in_config =
      settings.mentions("num_experts") ? "num_experts" : "num_local_experts";
  const std::string_view used_in_config =
      settings.mentions("top_k_experts") ? "top_k_experts" : "num_experts_per_tok";
  const std::string_view used_key = source.spell({used_in_config, "expert_used_count"});
  count_ = settings.count(source.spell({count_in_config, "expert_count"}));
  used_ = settings.count(used_key);
  if (used_ > count_) settings.reject(used_key, fmt::format("at most the {} experts", count_));
}

Moe ExpertsReader::read(int layer) const {
  // transformers 5 renamed Mixtral's block.
  const bool has_old_name = source_.peek(layer, {"block_sparse_moe.gate.weight", ""}) != nullptr;
  const std::string_view block = has_old_name ? "block_sparse_moe" : "mlp";
  const bool is_stacked =
      source_.peek(layer, {fmt::format("{}.experts.down_proj", block), kDownInGguf}) != nullptr;
  return with_router(layer, fmt::format("{}.gate.weight", block),
                     is_stacked ? read_stacks(layer, fmt::format("{}.experts.", block))
                                : read_separate(layer, fmt::format("{}.experts.", block)));
}

Moe ExpertsReader::read_bare_experts(int layer, std::string_view router) const {
  const bool is_stacked = source_.peek(layer, {"experts.down_proj", kDownInGguf}) != nullptr;
  return with_router(layer, router,
                     is_stacked ? read_stacks(layer, "experts.") : read_separate(layer, "experts."));
}

Moe ExpertsReader::read_with_biases(int layer) const {
  const auto bias = [&](Spelling name, const std::vector<int64_t>& shape) {
    return vector_of(source_.layer_weight(layer, name, shape));
  };
  Moe block = with_router(layer, "mlp.router.weight",
                          source_.is_gguf() ? read_stacks(layer, "") : read_alternating(layer));
  block.router_bias = bias({"mlp.router.bias", "ffn_gate_inp.bias"}, {count_});
  RoutedExperts& experts = block.experts;
  const int step = source_.is_gguf() ? 1 : 2;
  experts.gate_bias =
      bias({"mlp.experts.gate_up_proj_bias", "ffn_gate_exps.bias"}, {count_, int64_t{step} * hidden_});
  experts.up_bias =
      bias({"mlp.experts.gate_up_proj_bias", "ffn_up_exps.bias"}, {count_, int64_t{step} * hidden_});
  experts.gate_bias.step = experts.up_bias.step = step;
  experts.up_bias.first = step - 1;
  experts.down_bias = bias({"mlp.experts.down_proj_bias", "ffn_down_exps.bias"}, {count_, width_});
  return block;
}

Moe ExpertsReader::read_with_shared(int layer, int shared_hidden) const {
  const auto view = [&](std::string_view role, int rows, int columns) {
    return WeightView::of(*source_.layer_weight(
        layer,
        {fmt::format("mlp.shared_expert.{}_proj.weight", role), fmt::format("ffn_{}_shexp.weight", role)},
        {rows, columns}));
  };
  // llama.cpp's converter writes a matrix of one row, and its quantiser makes a vector of that.
  constexpr Spelling kScale{"mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"};
  std::vector<int64_t> scale_shape{1, width_};
  if (const Weight scale = source_.peek(layer, kScale); scale && scale->shape.size() == 1)
    scale_shape = {width_};

  Moe block = read(layer);
  block.shared =
      Mlp{.gate_and_up = {{view("gate", shared_hidden, width_), view("up", shared_hidden, width_)}},
          .down = {{view("down", width_, shared_hidden)}},
          .scale = vector_of(source_.layer_weight(layer, kScale, scale_shape))};
  return block;
}

Moe ExpertsReader::with_router(int layer, std::string_view router, std::vector<StoredExpert> experts) const {
  return {.router = matrix_of(source_.layer_weight(layer, {router, "ffn_gate_inp.weight"}, {count_, width_})),
          .experts = {std::make_shared<const std::vector<StoredExpert>>(std::move(experts)), used_},
          .normalizes = normalizes_};
}

// In floats, transformers keeps these matrices transposed. In MXFP4 they lie as usual.
std::vector<StoredExpert> ExpertsReader::read_alternating(int layer) const {
  const auto matrices = [&](std::string_view name, int64_t outputs, int64_t inputs) {
    const Weight found = source_.peek(layer, {name});
    const bool is_transposed = found != nullptr && info(found->type).block_length == 1;
    if (is_transposed) std::swap(outputs, inputs);
    const Weight stack = source_.layer_weight(layer, {name}, {count_, outputs, inputs});
    std::vector<StoredTensor> each;
    for (int expert = 0; expert < count_; ++expert) {
      const StoredTensor slice = slice_of(*stack, expert, 0, outputs);
      each.push_back(is_transposed ? slice.transposed() : slice);
    }
    return each;
  };
  const std::vector<StoredTensor> gate_and_up =
      matrices("mlp.experts.gate_up_proj", int64_t{2} * hidden_, width_);
  const std::vector<StoredTensor> down = matrices("mlp.experts.down_proj", width_, hidden_);
  std::vector<StoredExpert> experts;
  experts.reserve(count_);
  for (int expert = 0; expert < count_; ++expert)
    experts.push_back(
        {gate_and_up[expert].alternate_rows(0), gate_and_up[expert].alternate_rows(1), down[expert]});
  return experts;
}

std::vector<StoredExpert> ExpertsReader::read_stacks(int layer, std::string_view prefix) const {
  const auto stack = [&](std::string_view name, std::string_view in_gguf, int64_t rows, int64_t columns) {
    return source_.layer_weight(layer, {fmt::format("{}{}", prefix, name), in_gguf}, {count_, rows, columns});
  };
  const bool is_fused = !source_.is_gguf() || source_.peek(layer, {.gguf = kFusedInGguf}) != nullptr;
  const Weight gate = is_fused ? stack("gate_up_proj", kFusedInGguf, int64_t{2} * hidden_, width_)
                               : stack("", "ffn_gate_exps.weight", hidden_, width_);
  const Weight up = is_fused ? gate : stack("", "ffn_up_exps.weight", hidden_, width_);
  const Weight down = stack("down_proj", kDownInGguf, width_, hidden_);
  std::vector<StoredExpert> experts;
  experts.reserve(count_);
  for (int expert = 0; expert < count_; ++expert) {
    experts.push_back({slice_of(*gate, expert, 0, hidden_),
                       slice_of(*up, expert, is_fused ? hidden_ : 0, hidden_),
                       slice_of(*down, expert, 0, width_)});
  }
  return experts;
}

std::vector<StoredExpert> ExpertsReader::read_separate(int layer, std::string_view prefix) const {
  std::vector<StoredExpert> experts;
  for (int expert = 0; expert < count_; ++expert) {
    const auto matrix = [&](std::string_view name, std::string_view in_gguf, int rows, int columns) {
      return *source_.layer_weight(
          layer,
          {fmt::format("{}{}.{}.weight", prefix, expert, name), fmt::format("{}.{}.weight", in_gguf, expert)},
          {rows, columns});
    };
    experts.push_back({matrix(names_.gate, "ffn_gate", hidden_, width_),
                       matrix(names_.up, "ffn_up", hidden_, width_),
                       matrix(names_.down, "ffn_down", width_, hidden_)});
    for (const auto role : {&StoredExpert::gate, &StoredExpert::up, &StoredExpert::down}) {
      require_same_type(experts.front().*role, experts.back().*role);
    }
  }
  return experts;
}

}  // namespace stoker
