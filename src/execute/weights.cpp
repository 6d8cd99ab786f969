#include "execute/weights.h"

#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <span>
#include <utility>

#include "base/arena.h"
#include "execute/experts.h"

namespace stoker {
namespace {

using Parts = std::initializer_list<Weight>;

// Listing, sizing and loading are the same walk over the spec, with one of these three.
struct WeightLister {
  std::nullptr_t matrix(Parts parts) {
    std::ranges::copy_if(parts, std::back_inserter(weights), std::identity{});
    return nullptr;
  }

  std::nullptr_t vector(Parts parts) { return matrix(parts); }

  std::vector<Weight> weights;
};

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

InputWeights place_input(const ModelSpec& spec, const Share& share, auto& placer) {
  return {.rope_frequencies = placer.numbers(spec.rope.frequencies),
          .embedding = share.layers.first == 0 ? placer.matrix({spec.embedding}) : nullptr};
}

LayerWeights place_layer(const LayerSpec& layer, auto& placer) {
  const auto place = [&](const auto& block) { return place_block(block, placer); };
  return {.mixer_norm = placer.vector({layer.mixer_norm}),
          .attention = std::visit(place, layer.mixer),
          .feed_forward_norm = placer.vector({layer.feed_forward_norm}),
          .feed_forward = std::visit(place, layer.feed_forward)};
}

OutputWeights place_output(const ModelSpec& spec, const Share& share, const Matrix* embedding, auto& placer) {
  const bool is_tied = spec.output == spec.embedding && share.layers.first == 0;
  return {.norm = placer.vector({spec.output_norm}),
          .matrix = is_tied ? embedding : placer.matrix({spec.output})};
}

// `place` walks over one part of the model with the placer that it is given.
WeightCounter count_part(const DeviceSizes& device, auto place) {
  WeightCounter counter{.device = device};
  place(counter);
  return counter;
}

auto load_part(Device& device, auto place) {
  Buffer vectors = device.allocate(count_part(device, place).vectors.bytes());
  WeightLoader loader{.device = device, .vectors = Arena(vectors.get())};
  auto part = place(loader);
  part.memory = {std::move(loader.matrices), std::move(vectors)};
  return part;
}

}  // namespace

size_t weight_bytes(const ModelSpec& spec, const DeviceSizes& device, const Share& share) {
  size_t bytes = Experts::weight_bytes(spec, device, share);
  const auto add = [&](auto place) {
    const WeightCounter counter = count_part(device, place);
    bytes += counter.matrix_bytes + counter.vectors.bytes();
  };
  add([&](auto& placer) { place_input(spec, share, placer); });
  for (const LayerSpec& layer : std::span(spec.layers).subspan(share.layers.first, share.layers.count)) {
    add([&](auto& placer) { place_layer(layer, placer); });
  }
  if (share.layers.end() == std::ssize(spec.layers)) {
    add([&](auto& placer) { place_output(spec, share, nullptr, placer); });
  }
  return bytes;
}

std::vector<Weight> weights_of(const LayerSpec& layer) {
  WeightLister lister;
  place_layer(layer, lister);
  if (const auto* routed = std::get_if<ExpertsSpec>(&layer.feed_forward)) {
    for (const auto matrix : {&StoredExpert::gate, &StoredExpert::up, &StoredExpert::down}) {
      for (const StoredExpert& expert : routed->experts) lister.weights.push_back(&(expert.*matrix));
    }
  }
  return lister.weights;
}

InputWeights load_input(const ModelSpec& spec, Device& device, const Share& share) {
  return load_part(device, [&](auto& placer) { return place_input(spec, share, placer); });
}

LayerWeights load_layer(const LayerSpec& layer, Device& device) {
  return load_part(device, [&](auto& placer) { return place_layer(layer, placer); });
}

OutputWeights load_output(const ModelSpec& spec, Device& device, const Share& share,
                          const InputWeights& input) {
  return load_part(device, [&](auto& placer) { return place_output(spec, share, input.embedding, placer); });
}

}  // namespace stoker
