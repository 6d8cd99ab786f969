#pragma once

#include <cstddef>
#include <memory>
#include <variant>
#include <vector>

#include "device/device.h"
#include "model/spec.h"
#include "plan/placement.h"

namespace stoker {

struct AttentionWeights {
  HeadShape shape;
  int window;
  const Matrix* qkv;
  const float* bias;  // These three may be null.
  const float* query_norm;
  const float* key_norm;
  const Matrix* output;
};

struct DenseWeights {
  const Matrix* gate_and_up;
  const Matrix* down;
};

// The experts themselves are held by Experts.
struct RouterWeights {
  const Matrix* router;
};

using FeedForwardWeights = std::variant<DenseWeights, RouterWeights>;

struct LayerWeights {
  const float* mixer_norm;
  AttentionWeights attention;
  const float* feed_forward_norm;
  FeedForwardWeights feed_forward;
};

// A share of a model in a device's memory. What belongs to other shares is null.
struct Weights {
  float norm_epsilon;
  RopeSpec rope;
  const float* rope_frequencies;
  const Matrix* embedding;
  std::vector<LayerWeights> layers;  // From the share's first.
  const float* output_norm;
  const Matrix* output;

  // What the pointers point into.
  std::vector<std::unique_ptr<Matrix>> matrices;
  Buffer vectors;
};

// The whole model, for one device.
inline Share whole_model(const ModelSpec& spec) {
  return {.layers = {0, static_cast<int>(spec.layers.size())}};
}

// Experts included. Reads no weights.
size_t weight_bytes(const ModelSpec& spec, const DeviceSizes& device, const Share& share);

Weights load_weights(const ModelSpec& spec, Device& device, const Share& share);

}  // namespace stoker
