#include <algorithm>

#include "base/arithmetic.h"
#include "device/cuda/cuda.h"
#include "device/cuda/layout.h"
#include "device/cuda/workspace_sizes.h"

// The sizes of workspaces come from code that only nvcc compiles. These follow their layouts and round up,
// and a test holds them to the real ones.
namespace stoker {
namespace {

// One unpacked matrix or both operands in 8 bits, cuBLASLt's workspace, and the largest result.
size_t estimate_products(const WorkLimits& limits, size_t logits_bytes) {
  const size_t tokens = round_up(limits.tokens, 4);
  const size_t outputs = limits.outputs;
  const size_t float_rows = std::min<size_t>(8 * tokens, 512);
  const size_t results =
      std::max({2 * tokens * outputs, 4 * float_rows * outputs, 4096 * tokens, logits_bytes});
  if (limits.is_batch_invariant)
    return std::max(results, 4 * std::max<size_t>(tokens, 512) * outputs) + 32 * kMiB;
  const size_t weights = cuda::converted_weights(limits);
  const size_t eight_bit_operands = weights * 5 / 4 + (tokens + 64) * round_up(limits.inputs, 128) * 33 / 32;
  return std::max(2 * weights, eight_bit_operands) + 32 * kMiB + results;
}

// Each choice of an expert has a row of inputs, of hidden values and of results, and its place in the order.
// A shared expert has a row of results.
size_t estimate_experts(const WorkLimits& limits) {
  const ExpertLimits& experts = limits.experts;
  const size_t row = std::max(experts.width, experts.hidden) + 2 * experts.hidden + experts.width;
  const size_t streamed = saturating_subtract(round_up(experts.streamed_bytes, 32 * kMiB), 64 * kMiB);
  return ((2 * row + 64) * experts.used + size_t{2} * experts.width) * limits.tokens + streamed;
}

// Each of an H100's 132 multiprocessors keeps partial results of decoded rows, and of tiles of a prompt.
size_t estimate_attention(const HeadShape& shape, size_t own_partials) {
  const size_t group = shape.heads / std::max(shape.kv_heads, 1);
  return (132 * (12 * group + 3 * (128 + group)) + own_partials * shape.heads) * sizeof(float) *
         (shape.head_dim + 2);
}

class EstimatedCardSizes final : public DeviceSizes {
 public:
  DType activation_type() const override { return DType::kBF16; }

  size_t matrix_bytes(MatrixParts parts) const override { return cuda::matrix_bytes(parts); }
  size_t expert_bytes(const ExpertShape& shape) const override { return cuda::ExpertLayout(shape).bytes; }

  size_t workspace_bytes(const WorkLimits& limits) const override {
    const size_t own_partials = limits.is_batch_invariant ? limits.tokens : 0;
    constexpr size_t kSmallArraysBytes = kMiB;
    const size_t logits = sizeof(float) * limits.logit_rows * limits.vocab_size;
    return logits + estimate_products(limits, logits) + estimate_experts(limits) +
           largest_need(limits.heads,
                        [&](const HeadShape& shape) { return estimate_attention(shape, own_partials); }) +
           cuda::recurrence_workspace_bytes(limits) + kSmallArraysBytes +
           cuda::sparse_workspace_bytes(limits) + cuda::streams_workspace_bytes(limits);
  }
};

}  // namespace

const DeviceSizes& estimated_cuda_sizes() {
  static const EstimatedCardSizes sizes;
  return sizes;
}

}  // namespace stoker
