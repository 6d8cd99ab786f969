#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "model/source.h"
#include "model/spec.h"

// The parts that families are put together from. All throw Error.
namespace stoker {

// For a config.json that does not give them.
struct DecoderDefaults {
  double norm_epsilon = 1e-6;
  double rope_theta = 10000;
};

struct DecoderShape {
  int layers = 0;
  int width = 0;
  int feed_forward_width = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  DecoderDefaults defaults;

  int64_t query_width() const { return int64_t{heads} * head_dim; }
  int64_t kv_width() const { return int64_t{kv_heads} * head_dim; }
};

// Without `default_head_dim`, heads that are given no size divide the width.
DecoderShape read_decoder_shape(ModelSource& source, std::optional<int> default_head_dim = std::nullopt);

// The four projections: no biases, no norms and no window.
AttentionSpec read_attention(ModelSource& source, const DecoderShape& shape, int layer);

// Adds the norms of each head's query and key.
void read_head_norms(ModelSource& source, int layer, AttentionSpec& attention);

DenseFeedForwardSpec read_dense_feed_forward(ModelSource& source, const DecoderShape& shape, int layer);

// Which layers see only a window of the past.
class Windows {
 public:
  // The layers from `first_layer` on, unless layer_types lists each. A `window` of 0 is none.
  Windows(ModelSource& source, const DecoderShape& shape, int window, int first_layer = 0);

  // use_sliding_window and max_window_layers, as Qwen has them.
  static Windows read_optional(ModelSource& source, const DecoderShape& shape);

  int of_layer(int layer) const;

 private:
  int window_;
  int first_layer_;
  std::vector<bool> listed_;
};

// sliding_window, or 0 for none. `if_unmentioned` is the family's default in transformers.
int read_window(ModelSource& source, int if_unmentioned);

using FeedForwardSpec = decltype(LayerSpec::feed_forward);

// Embedding, pre-norm layers of the given attention and feed-forward, final norm and output.
ModelSpec read_decoder(ModelSource& source, const DecoderShape& shape, RopePairing pairing,
                       const std::function<AttentionSpec(int layer)>& read_mixer,
                       const std::function<FeedForwardSpec(int layer)>& read_feed_forward);

// The same with a dense feed-forward in every layer.
ModelSpec read_dense_decoder(ModelSource& source, const DecoderShape& shape, RopePairing pairing,
                             const std::function<AttentionSpec(int layer)>& read_mixer);

}  // namespace stoker
