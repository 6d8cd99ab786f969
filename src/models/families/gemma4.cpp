// Gemma 4: as Gemma 3, but the layers that see everything have fewer and larger heads, whose keys may be
// their values. One size has experts beside each MLP. The small ones have an embedding for each layer, and
// their later layers reuse the keys and values of earlier ones. Only the text model runs.

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numbers>

#include "blocks/per_layer_embedding.h"
#include "models/experts.h"
#include "models/families/families.h"
#include "models/families/gemma4_settings.h"

namespace stoker {
namespace {

class Gemma4Layers {
 public:
  Gemma4Layers(Decoder& decoder, const Gemma4Settings& settings) : decoder_(decoder), settings_(settings) {
    if (!settings.has_experts()) return;
    const int hidden =
        source_.settings().count(source_.spell({"moe_intermediate_size", "expert_feed_forward_length"}));
    experts_.emplace(source_, width_, hidden, /*normalizes=*/true,
                     ExpertNames{.gate = "gate_proj", .up = "up_proj", .down = "down_proj"});
  }

  Layer read(int layer) {
    settings_.check_override(layer);
    Layer blocks{
        decoder_.pre_norm(layer, kMixerNorm),
        attention(layer),
        decoder_.post_norm(layer, {"post_attention_layernorm.weight", "post_attention_norm.weight"}),
        decoder_.pre_norm(layer, {"pre_feedforward_layernorm.weight", "ffn_norm.weight"}),
        feed_forward(layer),
    };
    PostNorm last = decoder_.post_norm(layer, {"post_feedforward_layernorm.weight", "post_ffw_norm.weight"});
    if (settings_.per_layer_width() > 0) {
      blocks.insert(blocks.end(), {last, per_layer_gate(layer)});
      last = decoder_.post_norm(layer, {"post_per_layer_input_norm.weight", "post_norm.weight"});
    }
    constexpr Spelling kScale{"layer_scalar", "layer_output_scale.weight"};
    if (source_.peek(layer, kScale) != nullptr) last.layer_scale = vector(layer, kScale, 1);
    blocks.emplace_back(last);
    return blocks;
  }

  // The model scales the projection by 1 / sqrt(width) before its norm, and the sum by 1 / sqrt(2).
  PerLayerInputs per_layer_inputs(int vocab_size) {
    constexpr float kShare = std::numbers::sqrt2_v<float> / 2;
    const int each = settings_.per_layer_width();
    const int64_t all = int64_t{each} * settings_.shape().layers;
    PerLayerInputs block{
        .table = matrix_of(source_.weight(
            {"model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight"}, {vocab_size, all})),
        .projection = matrix_of(source_.weight(
            {"model.per_layer_model_projection.weight", "per_layer_model_proj.weight"}, {all, width_})),
        .norm = vector_of(
            source_.weight({"model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight"}, {each})),
        .table_scale = kShare * std::sqrt(static_cast<float>(each)),
        .epsilon = decoder_.epsilon() * static_cast<float>(width_)};
    block.norm.convert = [](float stored) { return stored * kShare; };
    return block;
  }

 private:
  VectorWeight vector(int layer, Spelling name, int64_t length) {
    return vector_of(source_.layer_weight(layer, name, {length}));
  }

  // Scores are not divided by the root of the head's size.
  Attention attention(int layer) {
    const int window = settings_.window_of(layer);
    const bool lacks_values =
        source_.is_gguf() ? source_.peek(layer, {.gguf = "attn_v.weight"}) == nullptr &&
                                source_.peek(layer, {.gguf = "attn_qkv.weight"}) == nullptr
                          : window == 0 && source_.settings().find_flag("attention_k_eq_v").value_or(false);
    Attention block = decoder_.attention(
        layer, {.window = window,
                .has_head_norms = true,
                .query_scale = std::sqrt(static_cast<float>(settings_.shape().heads_with(window).head_dim)),
                .values_are_keys = lacks_values,
                .shares_kv = settings_.shares_kv(layer)});
    block.normalizes_values = true;
    return block;
  }

  Block feed_forward(int layer) {
    const Mlp mlp = decoder_.mlp(layer, settings_.mlp_width_of(layer));
    if (!experts_) return mlp;
    MlpBesideMoe block{
        .mlp = mlp,
        .moe = experts_->read_bare_experts(layer, "router.proj.weight"),
        .mlp_norm = vector(layer, {"post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"}, width_),
        .router_norm = vector(layer, {"router.scale", "ffn_gate_inp.scale"}, width_),
        .expert_norm = vector(layer, {"pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"}, width_),
        .moe_norm = vector(layer, {"post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"}, width_),
        .epsilon = decoder_.epsilon()};
    block.router_norm.convert = [root = std::sqrt(static_cast<float>(width_))](float stored) {
      return stored / root;
    };
    // Where a GGUF has NVFP4 experts, the converter has folded these into their own scales.
    constexpr Spelling kScales{"router.per_expert_scale", "ffn_down_exps.scale"};
    if (!source_.is_gguf() || source_.peek(layer, kScales) != nullptr)
      block.moe.expert_scales = vector(layer, kScales, block.moe.experts.count());
    block.moe.experts.activation = Activation::kGeluTanh;
    return block;
  }

  PerLayerGate per_layer_gate(int layer) {
    const int each = settings_.per_layer_width();
    return {.layer = layer,
            .gate = matrix_of(source_.layer_weight(layer, {"per_layer_input_gate.weight", "inp_gate.weight"},
                                                   {each, width_})),
            .down = matrix_of(
                source_.layer_weight(layer, {"per_layer_projection.weight", "proj.weight"}, {width_, each}))};
  }

  Decoder& decoder_;
  const Gemma4Settings& settings_;
  ModelSource& source_ = decoder_.source();
  int width_ = decoder_.shape().width;
  std::optional<ExpertsReader> experts_;
};

}  // namespace

ModelSpec read_gemma4(ModelSource& source) {
  const Gemma4Settings settings(source);
  Decoder decoder(source, settings.shape());
  Gemma4Layers layers(decoder, settings);
  ModelSpec spec = decoder.stack([&](int layer) { return layers.read(layer); });
  if (settings.per_layer_width() == 0 && !settings.shares_kv(settings.shape().layers - 1)) return spec;

  // More than the residual passes between such layers, so they must lie on one device, as one Layer does.
  Layer whole;
  if (settings.per_layer_width() > 0) whole.emplace_back(layers.per_layer_inputs(spec.vocab_size));
  for (Layer& layer : spec.layers) std::ranges::move(layer, std::back_inserter(whole));
  spec.layers = {std::move(whole)};
  return spec;
}

}  // namespace stoker
