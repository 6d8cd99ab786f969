#pragma once

#include <cstddef>
#include <vector>

#include "base/arena.h"
#include "device/device.h"
#include "execute/step_input.h"
#include "execute/weights.h"
#include "model/spec.h"
#include "step/step.h"

namespace stoker {

// The one forward pass, for every family and device, with the weights, activations and KV pool that it uses.
class Transformer {
 public:
  // Over all layers. Throws Error if the type does not suit the model.
  static size_t page_bytes(const ModelSpec& spec, KvType type = KvType::kHalf);
  // Activations and the device's own workspace.
  static size_t working_bytes(const ModelSpec& spec, const DeviceSizes& device, const StepLimits& limits);

  Transformer(const ModelSpec& spec, Device& device, const StepLimits& limits, KvType kv_type);

  std::vector<PageRegion> page_regions() const;

  // Queues a step's operations and nothing else, so it can be recorded. Returns the logits, one row for each
  // of the shape's draws.
  Sums run(const StepShape& shape, const StepArrays& input, const TokenId* last_tokens);

 private:
  struct Scratch {
    Scratch(Arena& arena, const ModelSpec& spec, DType type, int rows);

    float* residual;
    std::byte* normalized;
    std::byte* query;
    std::byte* block_output;  // Of attention or of the gate: what the block's last product reads.
  };

  Activations activations(std::byte* buffer, RowRange rows, int columns) const;
  View<float> residual(RowRange rows) const;
  Activations add_and_normalize(RowRange rows, Sums addend, const float* weight);
  Activations project_and_store(const AttentionWeights& attention, KvPages pages, Activations x,
                                const StepArrays& input);
  Sums attend(const AttentionWeights& attention, KvPages pages, Activations query, const StepShape& shape,
              const StepArrays& input, RowRange wanted);
  Sums feed_forward(const FeedForwardWeights& weights, Activations x);
  Sums logits(Sums addend, const StepShape& shape, const StepArrays& input);

  Device& device_;
  int width_;
  Weights weights_;
  Buffer scratch_memory_;
  Scratch scratch_;
  Buffer pool_memory_;  // [layer][page]
  std::vector<KvPages> layer_pages_;
};

}  // namespace stoker
