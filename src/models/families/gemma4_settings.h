#pragma once

#include <optional>
#include <vector>

#include "models/decoder.h"

namespace stoker {

// What tells the sizes of Gemma 4 apart. Reading throws Error.
class Gemma4Settings {
 public:
  explicit Gemma4Settings(ModelSource& source);

  const DecoderShape& shape() const { return shape_; }
  int window_of(int layer) const;
  int64_t mlp_width_of(int layer) const;
  bool shares_kv(int layer) const { return layer >= shape_.layers - shared_layers_; }
  bool has_experts() const { return has_experts_; }
  int per_layer_width() const { return per_layer_width_; }  // Of a per-layer embedding; 0 for none.

  // Refuses a layer that config.json makes different from the others of its kind.
  void check_override(int layer) const;

 private:
  HeadShape read_override(int layer, HeadShape heads) const;
  HeadShape read_full_heads_of_config() const;
  void read_heads_of_gguf(const std::vector<int>& kv_heads);
  void read_shared_layers();

  ModelSource& source_;
  DecoderShape shape_;
  std::optional<Windows> windows_;
  int shared_layers_ = 0;
  int per_layer_width_ = 0;
  bool has_experts_ = false;
};

}  // namespace stoker
