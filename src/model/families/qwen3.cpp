// Qwen3: Llama with an RMS norm on each head's query and key.

#include "model/decoder.h"
#include "model/families/families.h"

namespace stoker {

ModelSpec read_qwen3(ModelSource& source) {
  source.settings().refuse_if_on("attention_bias");
  const DecoderShape shape = read_decoder_shape(source, /*default_head_dim=*/128);
  const Windows windows = Windows::read_optional(source, shape);
  return read_dense_decoder(source, shape, RopePairing::kHalves, [&](int layer) {
    AttentionSpec attention = read_attention(source, shape, layer);
    attention.window = windows.of_layer(layer);
    attention.query_norm =
        source.layer_weight(layer, {"self_attn.q_norm.weight", "attn_q_norm.weight"}, {shape.head_dim});
    attention.key_norm =
        source.layer_weight(layer, {"self_attn.k_norm.weight", "attn_k_norm.weight"}, {shape.head_dim});
    return attention;
  });
}

}  // namespace stoker
