#include "models/delta_net.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>

#include <fmt/core.h>

namespace stoker {
namespace {

constexpr std::string_view kLinearLayer = "linear_attention";
constexpr std::string_view kAttentionLayer = "full_attention";
constexpr std::string_view kSparseLayer =
    "indexed_attention";  // Its indexer's tensors tell it from the other.

// Keeps the numbers of a state within an int.
constexpr int kMostHeadsOrDimensions = 1024;

DeltaNetShape read_delta_net_shape(ModelSource& source) {
  Settings& settings = source.settings();
  const auto bounded = [&](std::string_view key, int unit = 1) {
    const int value = settings.count(key);
    if (value % unit != 0) settings.reject(key, fmt::format("a multiple of the {} value heads", unit));
    if (value / unit > kMostHeadsOrDimensions)
      settings.reject(key, fmt::format("at most {}", kMostHeadsOrDimensions * unit));
    return value / unit;
  };
  const std::string_view key_heads = source.spell({"linear_num_key_heads", "ssm.group_count"});
  DeltaNetShape shape{
      .key_heads = bounded(key_heads),
      .value_heads = bounded(source.spell({"linear_num_value_heads", "ssm.time_step_rank"})),
      .key_dim = bounded(source.spell({"linear_key_head_dim", "ssm.state_size"})),
      .order = source.is_gguf() && source.family() != "qwen3next" ? HeadOrder::kTiled : HeadOrder::kGrouped};
  shape.value_dim =
      source.is_gguf() ? bounded("ssm.inner_size", shape.value_heads) : bounded("linear_value_head_dim");
  if (shape.value_heads % shape.key_heads != 0)
    settings.reject(key_heads, fmt::format("a divisor of the {} value heads", shape.value_heads));

  const std::string_view taps = source.spell({"linear_conv_kernel_dim", "ssm.conv_kernel"});
  if (settings.find_count(taps).value_or(kConvolutionTaps) != kConvolutionTaps) settings.refuse(taps);
  return shape;
}

// Empty if the file has no list.
std::vector<bool> read_recurrent_layers(ModelSource& source, int layers) {
  Settings& settings = source.settings();
  const std::string_view key = source.spell({"layer_types", "attention.recurrent_layers"});
  std::vector<bool> listed;
  int drafting = 0;
  if (source.is_gguf()) {
    listed = settings.find_flags(key);
    drafting = settings.find_integer("nextn_predict_layers", 0).value_or(0);  // The list has those too.
  } else {
    for (const std::string& type : settings.find_texts(key)) {
      if (type != kLinearLayer && type != kAttentionLayer && type != kSparseLayer) settings.refuse(key);
      listed.push_back(type == kLinearLayer);
    }
  }
  if (listed.empty()) return listed;
  if (std::ssize(listed) == int64_t{layers} + drafting) listed.resize(layers);
  // The context length comes with RoPE, so some layer must have attention.
  if (std::ssize(listed) != layers || std::ranges::count(listed, false) == 0) {
    settings.reject(key, fmt::format("a list of {}, one for each layer, with some {}", layers + drafting,
                                     kAttentionLayer));
  }
  return listed;
}

}  // namespace

DeltaNetReader::DeltaNetReader(Decoder& decoder)
    : decoder_(decoder), shape_(read_delta_net_shape(decoder.source())) {
  Settings& settings = decoder.source().settings();
  const int layers = decoder.shape().layers;
  attention_interval_ = settings.find_count("full_attention_interval").value_or(4);
  listed_ = read_recurrent_layers(decoder.source(), layers);
  if (listed_.empty() && attention_interval_ > layers) {
    settings.reject("full_attention_interval", fmt::format("at most the {} layers", layers));
  }
}

bool DeltaNetReader::has(int layer) const {
  return listed_.empty() ? (layer + 1) % attention_interval_ != 0 : listed_[layer];
}

GatedDeltaNet DeltaNetReader::read(int layer, bool has_sigmoid_gate) const {
  ModelSource& source = decoder_.source();
  const auto weight = [&](std::string_view name, std::string_view in_gguf,
                          const std::vector<int64_t>& shape) {
    return source.layer_weight(layer, {fmt::format("linear_attn.{}", name), in_gguf}, shape);
  };
  if (!has_sigmoid_gate) require_activation(source.settings(), "output_gate_type", Activation::kSilu);
  const int heads = shape_.value_heads;
  const int convolved = shape_.convolved_width();
  std::vector<int64_t> taps{convolved, kConvolutionTaps};
  if (!source.is_gguf()) taps.insert(taps.begin() + 1, 1);

  GatedDeltaNet block{.state = {shape_},
                      .input = {read_input(layer)},
                      .output = matrix_of(weight("out_proj.weight", "ssm_out.weight",
                                                 {decoder_.shape().width, shape_.value_width()})),
                      .convolution = vector_of(weight("conv1d.weight", "ssm_conv1d.weight", taps)),
                      .dt_bias = vector_of(weight("dt_bias", "ssm_dt.bias", {heads})),
                      .decay_rates = vector_of(weight("A_log", "ssm_a", {heads})),
                      .norm = vector_of(weight("norm.weight", "ssm_norm.weight", {shape_.value_dim})),
                      .epsilon = decoder_.epsilon(),
                      .has_sigmoid_gate = has_sigmoid_gate};
  // llama.cpp's converter has done this already.
  if (!source.is_gguf()) block.decay_rates.convert = [](float logarithm) { return -std::exp(logarithm); };
  return block;
}

std::vector<WeightView> DeltaNetReader::read_input(int layer) const {
  constexpr Spelling kByKeyHead{"linear_attn.in_proj_qkvz.weight", "ssm_in.weight"};
  constexpr Spelling kRatesByKeyHead{"linear_attn.in_proj_ba.weight", "ssm_ba.weight"};
  const ModelSource& source = decoder_.source();
  const int heads = shape_.value_heads;
  const int group = heads / shape_.key_heads;
  const int values = group * shape_.value_dim;
  std::vector<WeightView> input =
      source.peek(layer, kByKeyHead) != nullptr
          ? read_by_key_head(layer, kByKeyHead, {shape_.key_dim, shape_.key_dim, values, values})
          : decoder_.fused_rows(
                layer, {.gguf = "attn_qkv_gate.weight"},
                {{{"linear_attn.in_proj_qkv.weight", "attn_qkv.weight"}, shape_.convolved_width()},
                 {{"linear_attn.in_proj_z.weight", "attn_gate.weight"}, shape_.value_width()}});
  const std::vector<WeightView> betas_and_dts =
      source.peek(layer, kRatesByKeyHead) != nullptr
          ? read_by_key_head(layer, kRatesByKeyHead, {group, group})
          : decoder_.fused_rows(layer, {.gguf = "ssm_beta_alpha.weight"},
                                {{{"linear_attn.in_proj_b.weight", "ssm_beta.weight"}, heads},
                                 {{"linear_attn.in_proj_a.weight", "ssm_alpha.weight"}, heads}});
  input.insert(input.end(), betas_and_dts.begin(), betas_and_dts.end());
  return input;
}

// Qwen3-Next's tensors hold all parts of one key head, then all of the next. This sorts the rows by part.
std::vector<WeightView> DeltaNetReader::read_by_key_head(int layer, Spelling name,
                                                         std::initializer_list<int> part_rows) const {
  const int head_rows = std::reduce(part_rows.begin(), part_rows.end());
  const WeightView whole = WeightView::of(*decoder_.source().layer_weight(
      layer, name, {int64_t{head_rows} * shape_.key_heads, decoder_.shape().width}));
  std::vector<WeightView> views;
  int first = 0;
  for (const int rows : part_rows) {
    for (int head = 0; head < shape_.key_heads; ++head)
      views.push_back(whole.cut_rows({head * head_rows + first, rows}));
    first += rows;
  }
  return views;
}

}  // namespace stoker
