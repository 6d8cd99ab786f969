#include "runner/shard_weights.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/arena.h"
#include "base/error.h"
#include "formats/copies.h"

namespace stoker {
namespace {

using MatrixUse = Declarations::MatrixUse;

// A layer's vectors share one allocation, as a GPU rounds each up to a large block. Without a `loader` this
// only takes their room.
void place_vectors(const DeclaredLayer& layer, Arena& arena, Device* loader) {
  for (const Declarations& block : layer.declared) {
    for (VectorWeight* weight : block.vectors) {
      if (weight->size() == 0) continue;
      auto* place = arena.take<float>(weight->size());
      if (!loader) continue;
      const std::vector<float> numbers = weight->read();
      loader->upload(place, numbers.data(), std::span(numbers).size_bytes());
      weight->loaded = place;
    }
    if (!block.rope) continue;
    const std::span<const float> frequencies = block.rope->spec.frequencies;
    auto* place = arena.take<float>(frequencies.size());
    if (!loader) continue;
    loader->upload(place, frequencies.data(), frequencies.size_bytes());
    block.rope->frequencies = place;
  }
}

size_t vector_bytes(const DeclaredLayer& layer) {
  Arena arena;
  place_vectors(layer, arena, nullptr);
  return arena.bytes();
}

// Columns that lie apart in the file are joined in a passing copy, which only a device that copies weights
// can take.
std::unique_ptr<Matrix> load_matrix(const MatrixWeight& weight, Device& loader) {
  if (weight.split.column_runs.empty()) return loader.load_matrix(weight.parts);
  STOKER_CHECK(loader.matrix_bytes(weight.parts) > 0);
  const WeightView& whole = weight.parts.front();
  const StoredTensor& tensor = *whole.tensors.front();
  std::vector<std::byte> bytes(copy_bytes(tensor, whole.rows, weight.split.column_runs));
  const StoredTensor joined = copy_matrix(tensor, whole.rows, weight.split.column_runs, bytes.data());
  whole.stored_rows().release_pages();
  return loader.load_matrix(std::array{WeightView::of(joined)});
}

}  // namespace

size_t ShardWeights::bytes(const DeclaredShard& shard, const DeviceSizes& device) {
  size_t total = 0;
  for (const DeclaredShard::Part& part : shard.parts()) total += bytes(part, shard, device);
  return total;
}

size_t ShardWeights::bytes(const DeclaredShard::Part& part, const DeclaredShard& shard,
                           const DeviceSizes& device) {
  size_t total = vector_bytes(part);
  if (part.experts()) total += Experts::layer_bytes(*part.experts(), part.absent_experts, device);
  for (const Declarations& block : part.declared) {
    for (const auto& [matrix, use] : block.matrices) {
      const bool is_in_ram =
          use == MatrixUse::kStreamed || (use == MatrixUse::kEmbedding && shard.embeds_from_ram());
      if (!is_in_ram && (use != MatrixUse::kLogits || !shard.is_tied()))
        total += device.matrix_bytes(matrix->parts);
    }
  }
  return total;
}

ShardWeights::ShardWeights(const DeclaredShard& shard, Experts* experts, Collective* collective)
    : shard_(shard), experts_(experts), collective_(collective), parts_(shard.parts().size()) {}

void ShardWeights::load(const DeclaredShard::Part& part, Device& loader) {
  PartMemory& memory = parts_[&part - shard_.parts().data()];
  memory.vectors = loader.allocate(vector_bytes(part));
  Arena arena(memory.vectors.get());
  place_vectors(part, arena, &loader);
  for (const Declarations& block : part.declared) {
    for (const auto& [matrix, use] : block.matrices) {
      if (use == MatrixUse::kStreamed) continue;
      if (use == MatrixUse::kEmbedding && shard_.embeds_from_ram()) {
        // A token reads so little of it that the device can fetch that over the bus.
        memory.staging = loader.allocate_staging(loader.matrix_bytes(matrix->parts));
        matrix->loaded =
            memory.matrices.emplace_back(loader.stream_matrix(matrix->parts, memory.staging.get())).get();
        for (const WeightView& view : matrix->parts) view.stored_rows().release_pages();
        continue;
      }
      matrix->loaded = use == MatrixUse::kLogits && shard_.is_tied()
                           ? shard_.find_matrix(MatrixUse::kEmbedding)->loaded
                           : memory.matrices.emplace_back(load_matrix(*matrix, loader)).get();
      if (matrix->split.kind != MatrixSplit::Kind::kNone) matrix->split.collective = collective_;
    }
  }
  if (RoutedExperts* routed = part.experts()) {
    if (routed->own) routed->collective = collective_;
    memory.experts = experts_->load_layer(loader, *routed, part.absent_experts);
    routed->loaded = memory.experts.get();
  }
}

}  // namespace stoker
