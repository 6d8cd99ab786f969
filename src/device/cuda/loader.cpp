#include "device/cuda/loader.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"
#include "formats/assembly.h"

namespace stoker::cuda {
namespace {

constexpr size_t kStagingBytes = 32 * kMiB;
constexpr size_t kLeastStagingBuffers = 2;
static_assert(kStagingBytes >= kPanelRows * Uploader::kMostRowBytes);

bool is_same_kind(const Weights& left, const Weights& right) {
  return left.type == right.type && left.is_row_major == right.is_row_major &&
         left.scales.per_row == right.scales.per_row;
}

// Quantised parts of one type are packed as one, so that small ones need no product of their own.
MatrixParts first_group(MatrixParts parts) {
  const WeightView& first = parts.front();
  if (is_plain_float(first.encoding)) return parts.first(1);
  const auto differs = [&](const WeightView& part) {
    return assembled_type(part) != assembled_type(first) || part.factor() != first.factor() ||
           !is_same_kind(shape_on_gpu(part), shape_on_gpu(first));
  };
  return {parts.begin(), std::find_if(parts.begin() + 1, parts.end(), differs)};
}

// Whether `next`, which lies after `segment` in memory, can pass for more of its rows.
bool continues(const Weights& segment, const Weights& next) {
  return is_same_kind(segment, next) &&
         (segment.is_row_major ? segment.is_bf16_table() : segment.rows % kPanelRows == 0);
}

// Some rows, counted through all of the parts.
void append_rows(MatrixParts parts, IndexRange rows, std::vector<WeightView>& out) {
  for (const WeightView& part : parts) {
    const int first = std::max(rows.first, 0);
    const int end = std::min(rows.end(), part.rows.count);
    if (first < end) out.push_back(part.cut_rows({first, end - first}));
    rows.first -= part.rows.count;
  }
}

bool can_join(const PackBatch& batch, DType stored_type, const Weights& out) {
  return batch.count < PackBatch::kCapacity && batch.stored_type == stored_type &&
         batch.shape.rows == out.rows && batch.shape.inputs == out.inputs && is_same_kind(batch.shape, out) &&
         !out.is_fp8_table();
}

void require_supported_width(const WeightView& view) {
  const std::string& name = view.tensors.front()->name;
  const int inputs = view.columns.count;
  if (inputs % 8 != 0)
    fail("tensor {} has {} columns, and the CUDA kernels need a multiple of 8. Use --device cpu.", name,
         inputs);
  if (Uploader::row_bytes(view) > Uploader::kMostRowBytes)
    fail("tensor {} is too wide for the CUDA kernels: {} columns. Use --device cpu.", name, inputs);
}

}  // namespace

size_t WeightLoader::widening_bytes(size_t ahead_bytes) {
  return saturating_subtract(round_up(ahead_bytes, kStagingBytes), kLeastStagingBuffers * kStagingBytes);
}

WeightLoader::WeightLoader(const Queue& queue)
    : queue_(queue), copies_(make_stream()), copied_(copies_.get()), uploader_(queue, copies_.get()) {
  add_staging(kLeastStagingBuffers);
}

void WeightLoader::widen(size_t ahead_bytes) { add_staging(widening_bytes(ahead_bytes) / kStagingBytes); }

void WeightLoader::add_staging(size_t count) {
  for (size_t i = 0; i < count; ++i)
    staging_.push_back({allocate_uncleared(kStagingBytes), std::make_unique<Event>(queue_.stream)});
}

std::unique_ptr<GpuMatrix> WeightLoader::load(MatrixParts parts) {
  Buffer memory = allocate_uncleared(matrix_bytes(parts));
  std::unique_ptr<GpuMatrix> matrix = put(parts, memory.get(), /*is_place_idle=*/true);
  const Weights& last = matrix->segments.back();
  matrix->turn = std::make_shared<WeightsInTurn>();
  matrix->turn->bytes = {memory.get(), last.data + weight_bytes(last)};
  matrix->memory = std::move(memory);
  release_pages(parts);
  return matrix;
}

std::unique_ptr<GpuMatrix> WeightLoader::stream(MatrixParts parts, std::byte* place) {
  return put(parts, place, /*is_place_idle=*/false);
}

// BF16 needs no repacking, and goes straight to a place that the queue is not using.
std::unique_ptr<GpuMatrix> WeightLoader::put(MatrixParts parts, std::byte* place, bool is_place_idle) {
  auto matrix = std::make_unique<GpuMatrix>(total_rows(parts), parts.front().columns.count);
  for (const WeightView& part : parts) require_supported_width(part);

  PendingRows pending;
  size_t offset = 0;
  for (MatrixParts rest = parts; !rest.empty();) {
    const MatrixParts group = first_group(rest);
    rest = rest.subspan(group.size());
    Weights shape = shape_on_gpu(group.front());
    shape.rows = total_rows(group);
    const Weights weights = placed(shape, place + offset);
    offset += weight_bytes(weights);
    if (group.front().encoding == DType::kBF16 && is_place_idle) {
      send(Upload{.reads = uploader_.start(weights.data, group)});
    } else {
      add(pending, group, weights);
    }
    if (!matrix->segments.empty() && continues(matrix->segments.back(), weights)) {
      matrix->segments.back().rows += weights.rows;
    } else {
      matrix->segments.push_back(weights);
    }
  }
  flush(pending);
  send(std::nullopt);
  return matrix;
}

std::vector<ExpertWeights> WeightLoader::load(std::span<const ExpertLoad> loads) {
  std::vector<ExpertLayout> layouts;
  std::vector<ExpertWeights> experts;
  for (const ExpertLoad& load : loads) {
    const ExpertLayout& layout = layouts.emplace_back(shape_of(*load.stored), load.place);
    experts.push_back({layout.gate.data, layout.up.data, layout.down.data});
  }
  // Matrices of one shape in a row are repacked by one kernel.
  PendingRows pending;
  const auto add_matrix = [&](const StoredTensor& stored, const Weights& out) {
    add(pending, std::array{WeightView::of(stored)}, out);
  };
  for (size_t i = 0; i < loads.size(); ++i) add_matrix(loads[i].stored->gate, layouts[i].gate);
  for (size_t i = 0; i < loads.size(); ++i) add_matrix(loads[i].stored->up, layouts[i].up);
  for (size_t i = 0; i < loads.size(); ++i) add_matrix(loads[i].stored->down, layouts[i].down);
  flush(pending);
  send(std::nullopt);
  return experts;
}

// In runs of whole panels that fit a staging buffer.
void WeightLoader::add(PendingRows& pending, MatrixParts parts, const Weights& out) {
  const WeightView& view = parts.front();
  const DType stored_type = assembled_type(view);
  const size_t row_bytes = Uploader::row_bytes(view);
  const int most_rows = static_cast<int>(kStagingBytes / row_bytes / kPanelRows) * kPanelRows;
  for (int first = 0; first < out.rows; first += most_rows) {
    const Weights run = rows_of(out, {first, std::min(most_rows, out.rows - first)});
    const size_t bytes = run.rows * row_bytes;
    if (pending.bytes + bytes > kStagingBytes || pending.bytes % alignof(float) != 0) flush(pending);
    if (pending.batches.empty() || !can_join(pending.batches.back(), stored_type, run)) {
      pending.batches.push_back({.stored = staging_[next_staging_].memory.get() + pending.bytes,
                                 .stored_type = stored_type,
                                 .shape = run});
    }
    PackBatch& batch = pending.batches.back();
    batch.factors[batch.count] = view.factor();
    batch.out[batch.count++] = run.data;
    append_rows(parts, {first, run.rows}, pending.sources);
    pending.bytes += bytes;
  }
}

void WeightLoader::flush(PendingRows& pending) {
  if (pending.bytes == 0) return;
  const StagingBuffer& buffer = staging_[next_staging_];
  next_staging_ = (next_staging_ + 1) % staging_.size();
  buffer.emptied->hold_back(copies_.get());
  send(Upload{uploader_.start(buffer.memory.get(), pending.sources), &buffer, std::move(pending.batches)});
  pending = {};
}

// The upload before is awaited only now, so that the readers always have work.
void WeightLoader::send(std::optional<Upload> next) {
  const std::optional<Upload> earlier = std::exchange(under_way_, std::move(next));
  if (!earlier) return;
  const Upload& arrived = *earlier;
  Uploader::finish(arrived.reads);
  copied_.place();
  copied_.hold_back(queue_.stream);
  if (!arrived.buffer) return;
  for (const PackBatch& batch : arrived.batches) pack(queue_, batch);
  // Kernels read weights without waiting for the kernel before them, so none may follow `pack` directly.
  check(cudaMemsetAsync(arrived.buffer->memory.get(), 0, 1, queue_.stream), "order the repacking");
  arrived.buffer->emptied->place();
}

// Beside the next copies, since it takes a good part of their time.
void WeightLoader::release_pages(MatrixParts parts) {
  // The checkpoint may be gone before this ends, so the task has its own description of each tensor.
  std::vector<StoredTensor> copied;
  for (const WeightView& part : parts) copied.push_back(part.stored_rows());
  releasing_ = std::async(std::launch::async, [tensors = std::move(copied)] {
    for (const StoredTensor& tensor : tensors) tensor.release_pages();
  });
}

}  // namespace stoker::cuda
