#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "device/device.h"
#include "model/spec.h"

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

struct FeedForwardWeights {
  const Matrix* gate_and_up;
  const Matrix* down;
};

struct LayerWeights {
  const float* mixer_norm;
  AttentionWeights attention;
  const float* feed_forward_norm;
  FeedForwardWeights feed_forward;
};

// A model in a device's memory.
struct Weights {
  float norm_epsilon;
  RopeSpec rope;
  const float* rope_frequencies;
  const Matrix* embedding;
  std::vector<LayerWeights> layers;
  const float* output_norm;
  const Matrix* output;

  // What the pointers point into.
  std::vector<std::unique_ptr<Matrix>> matrices;
  Buffer vectors;
};

// Reads no weights.
size_t weight_bytes(const ModelSpec& spec, const DeviceSizes& device);

Weights load_weights(const ModelSpec& spec, Device& device);

}  // namespace stoker
