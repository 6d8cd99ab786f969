// Qwen3-Next and Qwen3.5 to 3.8, dense or with experts: most layers are gated DeltaNet, and the others gated
// attention that rotates a part of each head. Only the text model runs.

#include "models/families/qwen3_5.h"

#include "models/delta_net.h"
#include "models/experts.h"
#include "models/families/families.h"

namespace stoker {
namespace {

DecoderShape read_text_shape(ModelSource& source, std::string_view prefix = "model.language_model.") {
  return read_qwen_hybrid_shape(source, prefix, /*rotated_share=*/0.25);
}

ReadFeedForward dense(Decoder& decoder) {
  return [&](int layer) { return decoder.mlp(layer); };
}

ReadFeedForward sparse(Decoder& decoder) { return read_qwen_hybrid_experts(decoder, /*normalizes=*/true); }

constexpr AttentionOptions kGated{.has_head_norms = true, .is_gated = true};

Layer layer_around(Decoder& decoder, int layer, const Block& mixer, const ReadFeedForward& feed_forward) {
  return {
      decoder.pre_norm(layer, kMixerNorm),
      mixer,
      decoder.pre_norm(layer, {kMlpNorm.hugging_face, "post_attention_norm.weight"}),
      feed_forward(layer),
  };
}

ModelSpec read_hybrid(ModelSource& source, ReadFeedForward (*kind)(Decoder&)) {
  Decoder decoder(source, read_text_shape(source));
  const ReadFeedForward feed_forward = kind(decoder);
  const DeltaNetReader delta_net(decoder);
  return decoder.stack([&](int layer) {
    const Block mixer =
        delta_net.has(layer) ? Block(delta_net.read(layer)) : Block(decoder.attention(layer, kGated));
    return layer_around(decoder, layer, mixer, feed_forward);
  });
}

// One more layer with attention.
Layer read_head(ModelSource& source, ReadFeedForward (*kind)(Decoder&)) {
  Decoder decoder(source, read_text_shape(source, "model."));
  const ReadFeedForward feed_forward = kind(decoder);
  return decoder.draft_head(source.peek({"mtp.fc.weight"}) ? "mtp." : "model.mtp.", [&](int layer) {
    return layer_around(decoder, layer, decoder.attention(layer, kGated), feed_forward);
  });
}

}  // namespace

// The vision tower goes unused. The draft head is read apart, though GGUF counts it among the blocks.
DecoderShape read_qwen_hybrid_shape(ModelSource& source, std::string_view prefix, double rotated_share) {
  source.enter_text_model(prefix);
  source.skip({"model.visual.", "mtp.", "model.mtp."});
  Settings& settings = source.settings();
  settings.refuse_if_on("attention_bias");
  DecoderShape shape = read_decoder_shape(source, {.head_dim = 256, .rotated_share = rotated_share});
  // The norms multiply by one plus their weight, which llama.cpp's converter has added already.
  shape.norm_offset = source.is_gguf() ? 0 : 1;

  const int drafting = settings.find_integer("nextn_predict_layers", 0).value_or(0);
  if (source.is_gguf() && drafting > 0) {
    if (drafting >= shape.layers) settings.reject("nextn_predict_layers", "less than the count of blocks");
    shape.layers -= drafting;
    source.skip_blocks(shape.layers, drafting);
  }
  return shape;
}

ReadFeedForward read_qwen_hybrid_experts(Decoder& decoder, bool normalizes) {
  ModelSource& source = decoder.source();
  Settings& settings = source.settings();
  const int hidden = settings.count(source.spell({"moe_intermediate_size", "expert_feed_forward_length"}));
  const int shared_hidden =
      settings.count(source.spell({"shared_expert_intermediate_size", "expert_shared_feed_forward_length"}));
  const ExpertsReader experts(source, decoder.shape().width, hidden, normalizes,
                              {.gate = "gate_proj", .up = "up_proj", .down = "down_proj"});
  return [=](int layer) { return experts.read_with_shared(layer, shared_hidden); };
}

ModelSpec read_qwen3_5(ModelSource& source) { return read_hybrid(source, dense); }
ModelSpec read_qwen3_5_moe(ModelSource& source) { return read_hybrid(source, sparse); }

// Their forerunner differs only in how DeltaNet's input matrices are stored.
ModelSpec read_qwen3_next(ModelSource& source) {
  if (!source.settings().find_flag("norm_topk_prob").value_or(true))
    source.settings().refuse("norm_topk_prob");
  return read_hybrid(source, sparse);
}

Layer read_qwen3_5_head(ModelSource& source) { return read_head(source, dense); }
Layer read_qwen3_5_moe_head(ModelSource& source) { return read_head(source, sparse); }

}  // namespace stoker
