// gpt-oss: attention with sinks, and a short window in every other layer; experts with a clamped SwiGLU.
// Every product but the last has a bias.

#include "models/decoder.h"
#include "models/experts.h"
#include "models/families/families.h"

namespace stoker {
namespace {

constexpr DecoderDefaults kGptOss{.heads = 64,
                                  .kv_heads = 8,
                                  .head_dim = 64,
                                  .context_length = 131'072,
                                  .norm_epsilon = 1e-5,
                                  .rope_theta = 150'000,
                                  .truncates_yarn = false};

void refuse_other_gpt_oss(ModelSource& source) {
  if (source.is_gguf()) return;
  Settings& settings = source.settings();
  for (const auto& [key, usual] : {std::pair{"swiglu_alpha", kSwigluAlpha}, {"swiglu_limit", kSwigluLimit}}) {
    if (static_cast<float>(settings.find_number(key).value_or(usual)) != usual) settings.refuse(key);
  }
  // Without either, transformers would assume YaRN.
  if (!settings.find_object("rope_scaling") && !settings.find_object("rope_parameters"))
    settings.reject("rope_parameters", "an object");
}

Attention attention_with_sinks(Decoder& decoder, int layer, int window) {
  ModelSource& source = decoder.source();
  Attention block = decoder.attention(layer, {.window = window, .has_bias = true});
  block.sinks = vector_of(
      source.layer_weight(layer, {"self_attn.sinks", "attn_sinks.weight"}, {decoder.shape().heads}));
  block.output_bias = vector_of(
      source.layer_weight(layer, {"self_attn.o_proj.bias", "attn_output.bias"}, {decoder.shape().width}));
  return block;
}

}  // namespace

ModelSpec read_gpt_oss(ModelSource& source) {
  refuse_other_gpt_oss(source);
  const DecoderShape shape = read_decoder_shape(source, kGptOss);
  const Windows windows(source, shape, read_window(source, 128), [](int layer) { return layer % 2 == 0; });
  const int hidden =
      source.settings().count(source.spell({"intermediate_size", "expert_feed_forward_length"}));
  const ExpertsReader experts(source, shape.width, hidden, /*normalizes=*/true, {});
  Decoder decoder(source, shape);
  return decoder.stack([&](int layer) -> Layer {
    Moe moe = experts.read_with_biases(layer);
    moe.experts.activation = Activation::kClampedSwiglu;
    return {
        decoder.pre_norm(layer, kMixerNorm),
        attention_with_sinks(decoder, layer, windows.of_layer(layer)),
        decoder.pre_norm(layer, {kMlpNorm.hugging_face, "post_attention_norm.weight"}),
        moe,
    };
  });
}

}  // namespace stoker
