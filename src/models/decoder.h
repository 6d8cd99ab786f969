#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "blocks/attention.h"
#include "blocks/mlp.h"
#include "blocks/norms.h"
#include "models/source.h"
#include "models/spec.h"

// The parts that families are put together from. All throw Error.
namespace stoker {

// What a family is like unless its settings say otherwise, as its configuration class in transformers has it.
struct DecoderDefaults {
  std::optional<int> heads;
  std::optional<int> kv_heads;  // Without it, as many as there are heads.
  std::optional<int> head_dim;  // Without it, the heads divide the width.
  std::optional<int> context_length;
  Activation activation = Activation::kSilu;  // No setting may name another.
  bool ties_embeddings = false;
  double norm_epsilon = 1e-6;
  double rope_theta = 10000;
  std::optional<double> window_rope_theta;  // In a family whose sliding-window layers have their own RoPE.
  std::optional<double> rotated_share;      // Of each head, in a family that can rotate just a part.
  bool truncates_yarn = true;               // For a GGUF from before the converter said so.
};

struct DecoderShape {
  int layers = 0;
  int width = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  DecoderDefaults defaults;
  RopePairing pairing = RopePairing::kHalves;
  float norm_offset = 0;  // Is added to the weights of the norms, other than DeltaNet's own.
  float embedding_scale = 1;
  std::optional<HeadShape> window_heads;  // In a family whose sliding-window layers have other heads.
  float logit_cap = 0;                    // As in LanguageHead.
  float logit_scale = 1;

  HeadShape heads_with(int window) const {
    return window > 0 && window_heads ? *window_heads : HeadShape{heads, kv_heads, head_dim};
  }
};

// Refuses settings that change the arithmetic, other than those that the family has read before. If that has
// read a list of KV heads, the default counts.
DecoderShape read_decoder_shape(ModelSource& source, const DecoderDefaults& defaults = {});

// Of the dense layers, if there are any.
int read_feed_forward_width(ModelSource& source);

// Refuses any other activation that this setting names.
void require_activation(Settings& settings, std::string_view key, Activation activation);

struct Positions {
  RopeSpec rope;
  RopeSpec window_rope;    // For layers with a sliding window. In most families it is the same.
  int context_length = 0;  // As the scaling extends it.
};

// Which layers see only a window of the past.
class Windows {
 public:
  // The layers for which `slides` holds, unless the settings list each. A `window` of 0 is none.
  Windows(ModelSource& source, const DecoderShape& shape, int window, std::function<bool(int layer)> slides);

  // use_sliding_window and max_window_layers, as Qwen has them.
  static Windows read_optional(ModelSource& source, const DecoderShape& shape);

  // Every so many layers, one sees all of the past, as in Gemma.
  static Windows read_periodic(ModelSource& source, const DecoderShape& shape, int usual_period);

  int of_layer(int layer) const;

 private:
  int window_;
  std::function<bool(int)> slides_;
  std::vector<bool> listed_;
};

// sliding_window, or 0 for none. `if_unmentioned` is the family's default in transformers.
int read_window(ModelSource& source, int if_unmentioned);

inline MatrixWeight matrix_of(Weight weight) { return {{WeightView::of(*weight)}}; }
inline VectorWeight vector_of(Weight weight) { return {{WeightView::of(*weight)}}; }

constexpr Spelling kMixerNorm{"input_layernorm.weight", "attn_norm.weight"};
constexpr Spelling kMlpNorm{"post_attention_layernorm.weight", "ffn_norm.weight"};

struct AttentionOptions {
  int window = 0;
  bool has_bias = false;
  bool has_head_norms = false;
  bool is_gated = false;
  float query_scale = 1;  // Beyond the usual 1 / sqrt(head_dim). It needs the head norms.
  bool values_are_keys = false;
  bool shares_kv = false;  // As in Attention.
};

// Reads the blocks of a decoder-only model under their usual names.
class Decoder {
 public:
  // One of several tensors with the same inputs, which a converter may have fused into one.
  struct Part {
    Spelling name;
    int64_t outputs;
  };

  Decoder(ModelSource& source, const DecoderShape& shape);

  PreNorm pre_norm(int layer, Spelling name);
  PostNorm post_norm(int layer, Spelling name);
  Attention attention(int layer, const AttentionOptions& options = {});
  Mlp mlp(int layer) { return mlp(layer, read_feed_forward_width(source_)); }
  Mlp mlp(int layer, int64_t hidden);

  // The embedding, the layers that `read_layer` gives, the final norm or a block in its place, and the output
  // matrix.
  ModelSpec stack(const std::function<Layer(int layer)>& read_layer, const std::optional<Block>& last = {});
  ModelSpec stack_without_head(const std::function<Layer(int layer)>& read_layer,
                               const std::optional<Block>& last = {});

  // A draft head around the layer that `read_layer` gives, or no blocks if the files have none. In
  // safetensors its names start with `prefix`, and in GGUF it is the block after the model's last.
  Layer draft_head(const std::string& prefix, const std::function<Layer(int layer)>& read_layer);

  // For blocks of other kinds.
  ModelSource& source() const { return source_; }
  const DecoderShape& shape() const { return shape_; }
  float epsilon() const { return epsilon_; }
  int context_length() const {
    return positions_ ? positions_->context_length : 0;
  }  // Once attention is read.
  VectorWeight norm_weight(Weight weight, float scale = 1) const;

  // A view of each part, whether the file has them apart or as the rows of the tensor `fused`.
  std::vector<WeightView> fused_rows(int layer, Spelling fused, std::initializer_list<Part> parts);

 private:
  std::vector<WeightView> qkv_rows(int layer, const AttentionOptions& options);
  VectorWeight qkv_bias(int layer, const HeadShape& heads);
  RopeSpec rope(int window);

  ModelSource& source_;
  DecoderShape shape_;
  float epsilon_;
  std::optional<Positions> positions_;
};

}  // namespace stoker
