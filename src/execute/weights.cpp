#include "execute/weights.h"

#include <initializer_list>
#include <span>
#include <utility>

#include "base/arena.h"
#include "execute/experts.h"

namespace stoker {
namespace {

using Parts = std::initializer_list<Weight>;

// Sizing and loading are the same walk over the spec, with one of these two.
struct WeightCounter {
  const Matrix* matrix(Parts parts) {
    matrix_bytes += device.matrix_bytes(parts);
    return nullptr;
  }

  const float* numbers(std::span<const float> values) { return vectors.take<float>(values.size()); }

  const float* vector(Parts parts) {
    size_t count = 0;
    for (const Weight part : parts) count += part ? part->columns() : 0;
    return vectors.take<float>(count);
  }

  const DeviceSizes& device;
  size_t matrix_bytes = 0;
  Arena vectors;
};

struct WeightLoader {
  const Matrix* matrix(Parts parts) { return matrices.emplace_back(device.load_matrix(parts)).get(); }

  const float* numbers(std::span<const float> values) {
    if (values.empty()) return nullptr;
    auto* place = vectors.take<float>(values.size());
    device.upload(place, values.data(), values.size_bytes());
    return place;
  }

  const float* vector(Parts parts) {
    std::vector<float> joined;
    for (const Weight part : parts) {
      if (!part) continue;
      const std::vector<float> values = decode(*part);
      joined.insert(joined.end(), values.begin(), values.end());
    }
    return numbers(joined);
  }

  Device& device;
  Arena vectors;
  std::vector<std::unique_ptr<Matrix>> matrices;
};

AttentionWeights place_block(const AttentionSpec& spec, auto& placer) {
  return {.shape = {spec.heads, spec.kv_heads, spec.head_dim},
          .window = spec.window,
          .qkv = placer.matrix({spec.query, spec.key, spec.value}),
          .bias = placer.vector({spec.query_bias, spec.key_bias, spec.value_bias}),
          .query_norm = placer.vector({spec.query_norm}),
          .key_norm = placer.vector({spec.key_norm}),
          .output = placer.matrix({spec.output})};
}

FeedForwardWeights place_block(const DenseFeedForwardSpec& spec, auto& placer) {
  return DenseWeights{.gate_and_up = placer.matrix({spec.gate, spec.up}), .down = placer.matrix({spec.down})};
}

FeedForwardWeights place_block(const ExpertsSpec& spec, auto& placer) {
  return RouterWeights{placer.matrix({spec.router})};
}

Weights place_model(const ModelSpec& spec, LayerRange layers, auto& placer) {
  const auto place = [&](const auto& block) { return place_block(block, placer); };
  Weights weights{.norm_epsilon = spec.norm_epsilon,
                  .rope = spec.rope,
                  .rope_frequencies = placer.numbers(spec.rope.frequencies),
                  .embedding = layers.first == 0 ? placer.matrix({spec.embedding}) : nullptr};
  for (const LayerSpec& layer : std::span(spec.layers).subspan(layers.first, layers.count)) {
    weights.layers.push_back({.mixer_norm = placer.vector({layer.mixer_norm}),
                              .attention = std::visit(place, layer.mixer),
                              .feed_forward_norm = placer.vector({layer.feed_forward_norm}),
                              .feed_forward = std::visit(place, layer.feed_forward)});
  }
  if (layers.end() < std::ssize(spec.layers)) return weights;
  weights.output_norm = placer.vector({spec.output_norm});
  const bool is_tied = spec.output == spec.embedding && weights.embedding;
  weights.output = is_tied ? weights.embedding : placer.matrix({spec.output});
  return weights;
}

WeightCounter count_weights(const ModelSpec& spec, const DeviceSizes& device, LayerRange layers) {
  WeightCounter counter{.device = device};
  place_model(spec, layers, counter);
  return counter;
}

}  // namespace

size_t weight_bytes(const ModelSpec& spec, const DeviceSizes& device, const Share& share) {
  const WeightCounter counter = count_weights(spec, device, share.layers);
  return counter.matrix_bytes + counter.vectors.bytes() + Experts::weight_bytes(spec, device, share);
}

Weights load_weights(const ModelSpec& spec, Device& device, const Share& share) {
  Buffer vectors = device.allocate(count_weights(spec, device, share.layers).vectors.bytes());
  WeightLoader loader{.device = device, .vectors = Arena(vectors.get())};
  Weights weights = place_model(spec, share.layers, loader);
  weights.matrices = std::move(loader.matrices);
  weights.vectors = std::move(vectors);
  return weights;
}

}  // namespace stoker
