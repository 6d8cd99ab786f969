#include "device/cuda/layout.h"

#include <algorithm>

#include "base/arena.h"
#include "base/arithmetic.h"
#include "device/cuda/cuda.h"
#include "formats/blocks.h"

namespace stoker::cuda {
namespace {

size_t row_major_bytes(const Weights& weights) {
  return stored_bytes(weights.type, int64_t{weights.rows} * weights.inputs);
}

// Zero if cuBLASLt could not take them.
int fp8_scales_per_row(const WeightView& view) {
  const BlockValues& scales = view.tensors.front()->scales;
  if (view.rows.count % kStripRows != 0) return 0;
  if (scales.bytes.empty() || scales.block_columns >= view.tensors.front()->columns()) return 1;
  const bool are_aligned =
      (scales.block_columns | view.columns.first | view.columns.count) % kPanelDepth == 0;
  return are_aligned ? view.columns.count / kPanelDepth : 0;
}

}  // namespace

int table_bytes(DType type) {
  if (info(type).block_length == 1) return 0;
  return visit_block_type(
      type, []<typename Block>(std::type_identity<Block>) { return Block::kGrid ? kGridTableBytes : 0; });
}

size_t converted_weights(const WorkLimits& limits) {
  constexpr int kMostLeanTokens = 1024;
  constexpr size_t kLeanWeights = size_t{48} << 20;
  return limits.tokens > kMostLeanTokens ? limits.weights : std::min(limits.weights, kLeanWeights);
}

Weights shape_on_gpu(const WeightView& view) {
  const int rows = view.rows.count;
  const int inputs = view.columns.count;
  if (view.encoding == DType::kF8E4M3 && view.tensors.front()->has_fp8_activations) {
    if (const int per_row = fp8_scales_per_row(view))
      return {nullptr, DType::kF8E4M3, rows, inputs, true, {.per_row = per_row}};
  }
  const DType type = type_on_gpu(view.encoding);
  return {nullptr, type, rows, inputs, type == DType::kBF16};
}

Weights placed(Weights shape, std::byte* place) {
  shape.data = place;
  if (shape.is_fp8_table())
    shape.scales = {reinterpret_cast<float*>(place + row_major_bytes(shape)), shape.scales.per_row,
                    shape.rows};
  return shape;
}

Weights rows_of(const Weights& weights, IndexRange rows) {
  Weights part = weights;
  part.rows = rows.first;
  part.data += weights.is_row_major ? row_major_bytes(part) : weight_bytes(part);
  if (weights.is_fp8_table()) part.scales.data += rows.first;
  part.rows = rows.count;
  return part;
}

size_t weight_bytes(const Weights& weights) {
  if (weights.is_bf16_table()) return row_major_bytes(weights);
  if (weights.is_fp8_table()) {
    // Kernels fetch the scales of a whole panel, also where the rows end inside it.
    const size_t scales = size_t{1} * weights.rows * weights.scales.per_row + kPanelRows;
    return round_up(row_major_bytes(weights) + scales * sizeof(float), Arena::kAlignment);
  }
  return size_t{kStripsPerPanel} * strip_bytes(weights.type) * divide_up(weights.rows, kPanelRows) *
         divide_up(weights.inputs, kPanelDepth);
}

size_t matrix_bytes(MatrixParts parts) {
  size_t bytes = 0;
  for (const WeightView& part : parts) bytes += weight_bytes(shape_on_gpu(part));
  return bytes > kCudaBlockBytes / 2 ? round_up(bytes, kCudaBlockBytes) : bytes;
}

ExpertLayout::ExpertLayout(const ExpertShape& shape, std::byte* place) {
  Arena arena(place);
  const auto take = [&](DType stored, int rows, int inputs) {
    Weights weights{nullptr, type_on_gpu(stored), rows, inputs};
    weights.data = arena.take<std::byte>(weight_bytes(weights));
    return weights;
  };
  gate = take(shape.gate, shape.hidden, shape.width);
  up = take(shape.up, shape.hidden, shape.width);
  down = take(shape.down, shape.width, shape.hidden);
  bytes = round_up(arena.bytes(), Arena::kAlignment);
}

}  // namespace stoker::cuda
