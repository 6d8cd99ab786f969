#pragma once

#include <cstddef>
#include <vector>

#include "base/kv_type.h"
#include "device/device.h"
#include "models/spec.h"
#include "runner/shard.h"
#include "step/step.h"

namespace stoker {

// The whole model, for one device.
inline Shard whole_model(const ModelSpec& spec) {
  return {.layers = {0, static_cast<int>(spec.layers.size())}};
}

// Bytes over all layers of a shard.
struct StateSizes {
  size_t page_bytes = 0;         // Of one page, in the layers of full attention.
  size_t window_page_bytes = 0;  // Likewise in those with a sliding window.
  size_t state_bytes = 0;        // Of one recurrent state.
  int window = 0;                // The widest.
};

// Of the layer's MLPs that a shard can leave in RAM, as the file has them.
size_t movable_mlp_bytes(const DeclaredLayer& layer);

inline bool stays_in_ram(const Declarations& block) {
  return !block.matrices.empty() && block.matrices.front().use == Declarations::MatrixUse::kStreamed;
}

// A shard's own copy of its blocks, with all that they declare. Planning adds that up, and loading fills it
// in. It reads no weights.
class DeclaredShard {
 public:
  // One of the model's layers, or the blocks that come before or after them.
  struct Part : DeclaredLayer {
    int absent_experts = 0;
  };

  DeclaredShard(const ModelSpec& spec, const Shard& shard);

  const Shard& shard() const { return shard_; }
  int width() const { return width_; }
  int residual_streams() const { return residual_streams_; }

  // In the order in which they run. The parts that are no layers have no blocks where another shard has
  // those.
  const std::vector<Part>& parts() const { return parts_; }
  const Part& input() const { return parts_.front(); }
  // The index is as the whole model counts.
  const Part& layer(int index) const { return parts_[index - shard_.layers.first + 1]; }
  const Part& output() const { return parts_[parts_.size() - 2]; }
  const Part& draft_head() const { return parts_.back(); }
  bool is_first() const { return shard_.layers.first == 0; }
  bool is_last() const { return !output().blocks.empty(); }
  bool has_draft_head() const { return !draft_head().blocks.empty(); }
  bool has_ram_mlps() const { return streamed_mlp_bytes_ > 0; }
  bool embeds_from_ram() const { return has_ram_mlps() && !is_tied(); }

  // Null unless this shard has a matrix of that use.
  const MatrixWeight* find_matrix(Declarations::MatrixUse use) const;
  bool is_tied() const;  // It has the embedding, and that is its output matrix too.

  StateSizes state_sizes(KvType type) const;  // Throws Error if the type does not suit the model.
  ExpertLimits expert_limits() const;
  WorkLimits work_limits(const StepLimits& limits) const;

  // Calls `visit(declarations)` for each block.
  void for_each_block(auto visit) const {
    for (const Part& part : parts_) {
      for (const Declarations& block : part.declared) visit(block);
    }
  }

 private:
  void leave_mlps_in_ram(Part& part);

  Shard shard_;
  int width_;
  int residual_streams_;
  std::vector<Part> parts_;
  size_t streamed_mlp_bytes_ = 0;  // Of the largest.
};

// Of one block's keys and values. Throws Error if the type does not suit them.
size_t page_bytes(const KvState& kv, KvType type);

// Over all layers with attention, of either kind.
size_t page_bytes(const ModelSpec& spec, KvType type = KvType::kHalf);

}  // namespace stoker
