// Muse-Glimmer: gated attention, in which three layers with RoPE and a window go to each that has neither,
// and a norm both before and after attention and MLP. Only the text model runs.

#include "models/decoder.h"
#include "models/families/families.h"

namespace stoker {
namespace {

constexpr DecoderDefaults kMuseGlimmer{
    .heads = 32, .kv_heads = 2, .head_dim = 128, .context_length = 131'072, .norm_epsilon = 1e-5};

DecoderShape read_muse_glimmer_shape(ModelSource& source) {
  source.enter_text_model("model.language_model.");
  source.skip({"model.vision_tower.", "model.vision_adapter.", "model.vision_projection."});
  Settings& settings = source.settings();
  settings.refuse_if_on("attention_bias");
  const double cap = settings.find_number("final_logit_softcapping").value_or(20);
  const double scale =
      settings.find_number(source.spell({"output_multiplier", "logit_scale"})).value_or(0.19611613513818404);
  DecoderShape shape = read_decoder_shape(source, kMuseGlimmer);
  shape.logit_cap = static_cast<float>(cap);
  shape.logit_scale = static_cast<float>(scale);
  if (source.is_gguf()) shape.pairing = RopePairing::kAdjacent;
  return shape;
}

class MuseGlimmerLayers {
 public:
  explicit MuseGlimmerLayers(Decoder& decoder)
      : decoder_(decoder),
        windows_(source_, decoder.shape(), read_window(source_, 2048),
                 [this](int layer) { return is_local(layer); }),
        rope_bases_(source_.settings().find_integers("layer_rope_theta")) {
    const int layers = decoder.shape().layers;
    if (!rope_bases_.empty() && std::ssize(rope_bases_) != layers)
      source_.settings().reject("layer_rope_theta", "a list with one number for each layer");
  }

  Layer read(int layer) {
    return {
        centred(decoder_.pre_norm(layer, kMixerNorm)),
        attention(layer),
        post_norm(layer, {"post_attention_layernorm.weight", "post_attention_norm.weight"}),
        centred(decoder_.pre_norm(layer, {"pre_feedforward_layernorm.weight", "ffn_norm.weight"})),
        decoder_.mlp(layer),
        post_norm(layer, {"post_feedforward_layernorm.weight", "post_ffw_norm.weight"}),
    };
  }

 private:
  bool is_local(int layer) const { return (decoder_.shape().layers - 1 - layer) % 4 != 0; }

  // transformers asks only whether a layer's base is zero.
  bool has_rope(int layer) const {
    if (source_.is_gguf()) return windows_.of_layer(layer) > 0;
    return rope_bases_.empty() ? is_local(layer) : rope_bases_[layer] != 0;
  }

  // The norms within layers multiply by one plus their weight, which llama.cpp's converter has added already.
  template <typename Norm>
  Norm centred(Norm norm) const {
    if (!source_.is_gguf()) norm.weight.convert = [](float stored) { return 1 + stored; };
    return norm;
  }

  PostNorm post_norm(int layer, Spelling name) {
    PostNorm norm = centred(decoder_.post_norm(layer, name));
    norm.epsilon = static_cast<float>(source_.settings().find_number("post_norm_eps").value_or(1e-8));
    return norm;
  }

  // The norms of queries and keys have no weights. The converter makes up some that hold the queries' scale.
  Attention attention(int layer) {
    Attention block =
        decoder_.attention(layer, {.window = windows_.of_layer(layer), .has_head_norms = source_.is_gguf()});
    if (!source_.is_gguf()) {
      const double scale = source_.settings().find_number("qk_scale_factor").value_or(3.87);
      block.query_norm.given.assign(block.kv.shape.head_dim, static_cast<float>(scale));
      block.key_norm.given.assign(block.kv.shape.head_dim, 1);
    }
    const Weight gate = source_.layer_weight(layer, {"self_attn.gate_proj.weight", "attn_gate.weight"},
                                             {block.output.inputs(), decoder_.shape().width});
    block.qkv.parts.push_back(WeightView::of(*gate));
    block.is_gated = block.gates_come_last = true;
    if (!has_rope(layer)) block.rope.spec = {.frequencies = {0}};  // One pair that never turns.
    return block;
  }

  Decoder& decoder_;
  ModelSource& source_ = decoder_.source();
  Windows windows_;
  std::vector<int> rope_bases_;
};

}  // namespace

ModelSpec read_muse_glimmer(ModelSource& source) {
  Decoder decoder(source, read_muse_glimmer_shape(source));
  MuseGlimmerLayers layers(decoder);
  ModelSpec spec = decoder.stack([&](int layer) { return layers.read(layer); });
  spec.input.emplace_back(EmbeddingNorm{{{.given = std::vector<float>(spec.width, 1)}, decoder.epsilon()}});
  return spec;
}

}  // namespace stoker
