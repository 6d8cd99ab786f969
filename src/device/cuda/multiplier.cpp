#include "device/cuda/multiplier.h"

#include <algorithm>

#include "device/cuda/kernels/product.h"

namespace stoker::cuda {
namespace {

constexpr size_t kBf16Bytes = 2;

// Above these many tokens cuBLASLt wins: on dense weights, and even after unpacking quantised ones, sooner
// where the fused kernel cannot use Hopper's warpgroups.
constexpr int kMostFusedDense = 32;
constexpr int kMostFusedPacked = 1536;
constexpr int kMostFusedPackedByWarps = 256;

// Rows of floats that there is always room for, counting each part of a product.
constexpr int kFloatRows = 512;

size_t sums_bytes(const WorkLimits& limits) {
  const size_t tokens = limits.tokens;
  const size_t outputs = limits.outputs;
  return std::max({tokens * outputs * kBf16Bytes,
                   std::min<size_t>(tokens * kMaxProductParts, kFloatRows) * outputs * sizeof(float),
                   tokens * std::min<size_t>(outputs, kMaxExperts) * sizeof(float),
                   sizeof(float) * limits.logit_rows * limits.vocab_size});
}

bool is_dense(const GpuMatrix& matrix) {
  return matrix.segments.size() == 1 && matrix.segments.front().is_row_major;
}

std::future<std::unique_ptr<Blas>> load_blas(const Queue& queue) {
  return std::async(std::launch::async, [=] {
    queue.select();
    return std::make_unique<Blas>(queue);
  });
}

}  // namespace

size_t Multiplier::workspace_bytes(const WorkLimits& limits) {
  return Blas::kWorkspaceBytes + sums_bytes(limits) + limits.weights * kBf16Bytes;
}

Multiplier::Multiplier(const Queue& queue, const WorkLimits& limits)
    : queue_(queue),
      limits_(limits),
      loading_blas_(load_blas(queue)),
      sums_(allocate_on_gpu(queue, sums_bytes(limits))),
      unpacked_(allocate_on_gpu(queue, limits.weights * kBf16Bytes)) {}

PartialSums Multiplier::multiply(const Activations& input, const GpuMatrix& matrix) {
  if (!blas_) blas_ = loading_blas_.get();
  const bool dense = is_dense(matrix);
  const bool fits_unpacked = size_t{1} * matrix.outputs() * matrix.inputs() <= limits_.weights &&
                             matrix.outputs() <= limits_.outputs;
  const int most_fused = dense              ? kMostFusedDense
                         : queue_.is_hopper ? kMostFusedPacked
                                            : kMostFusedPackedByWarps;
  const bool suits_fused = input.rows <= most_fused && room_for_floats(input, matrix) > 0;
  if (suits_fused || !(dense || fits_unpacked)) return multiply_fused(input, matrix);

  // Scores from which a choice is made stay floats: in BF16, a logit of 20 would be off by up to 0.06, and
  // experts that are close would tie. Any matrix that is narrow enough counts as a router.
  const bool are_logits =
      (matrix.outputs() == limits_.vocab_size || matrix.outputs() == limits_.own_logits) &&
      input.rows <= limits_.logit_rows;
  const DType type = are_logits || matrix.outputs() <= kMaxExperts ? DType::kF32 : DType::kBF16;
  blas_->multiply(input, as_dense(matrix), matrix.outputs(), type, sums_.get());
  return {sums_.get(), type, 1, input.rows, matrix.outputs()};
}

int Multiplier::room_for_floats(const Activations& input, const GpuMatrix& matrix) const {
  const size_t parts = sums_bytes(limits_) / (sizeof(float) * input.rows * matrix.outputs());
  return static_cast<int>(std::min<size_t>(kMaxProductParts, parts));
}

PartialSums Multiplier::multiply_fused(const Activations& input, const GpuMatrix& matrix) {
  const std::span<const Weights> segments = matrix.segments;
  // Where launches do not overlap, each segment must fill the card alone, and the largest decides on the
  // parts.
  const bool are_together = queue_.overlaps_launches;
  const std::span largest(std::ranges::max_element(segments, {}, &Weights::rows), 1);
  ProductShape shape = product_shape(queue_, input.rows, are_together ? segments : largest,
                                     {1, room_for_floats(input, matrix)});
  auto* sums = reinterpret_cast<float*>(sums_.get());
  int first_row = 0;
  for (const Weights& segment : segments) {
    if (!are_together) shape = product_shape(queue_, input.rows, {&segment, 1}, {shape.parts, shape.parts});
    product(queue_, {segment, input, sums + first_row, matrix.outputs(), shape, first_row > 0});
    first_row += segment.rows;
  }
  return {sums, DType::kF32, shape.parts, input.rows, matrix.outputs()};
}

const std::byte* Multiplier::as_dense(const GpuMatrix& matrix) {
  if (is_dense(matrix)) return matrix.segments.front().data;
  std::byte* next = unpacked_.get();
  for (const Weights& segment : matrix.segments) {
    const size_t bytes = kBf16Bytes * segment.rows * segment.inputs;
    if (segment.is_row_major) {
      check(cudaMemcpyAsync(next, segment.data, bytes, cudaMemcpyDeviceToDevice, queue_.stream),
            "copy weights");
    } else {
      unpack(queue_, segment, next);
    }
    next += bytes;
  }
  return unpacked_.get();
}

}  // namespace stoker::cuda
