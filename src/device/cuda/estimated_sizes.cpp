#include <algorithm>

#include "base/arena.h"
#include "base/arithmetic.h"
#include "device/cuda/cuda.h"
#include "device/cuda/sparse_sizes.h"
#include "formats/blocks.h"

// The kernels' own sizes come from code that only nvcc compiles. These follow their layouts and round up, and
// a test holds them to the real ones.
namespace stoker {
namespace {

// On the card, each 128 weights have their own 16-bit scale and minimum, and those of a group take a byte
// each. IQ3_S is widened to 4 bits.
template <typename Block>
constexpr size_t bytes_of_128_weights() {
  const int code_bits = std::is_same_v<Block, BlockIQ3_S> || Block::kLookup ? 4 : Block::kBits;
  const int groups = 128 / Block::kGroup;
  const int scale_bytes = Block::kLength > Block::kGroup ? 2 + groups : 2 * groups;
  return 16 * code_bits + (Block::kHasMin ? 2 : 1) * scale_bytes;
}

bool is_float_type(DType type) { return info(type).block_length == 1; }

// Matrices are padded to whole panels of 64 rows by 128 inputs.
size_t bytes_in_panels(DType type, size_t rows, size_t inputs) {
  const size_t runs = round_up(rows, 64) * divide_up(inputs, 128);
  if (is_float_type(type)) return runs * stored_bytes(DType::kBF16, 128);
  return runs * visit_block_type(type, []<typename Block>(std::type_identity<Block>) {
           return bytes_of_128_weights<Block>();
         });
}

// One unpacked matrix, cuBLASLt's workspace, and the largest result.
size_t estimate_products(const WorkLimits& limits, size_t logits_bytes) {
  const size_t tokens = limits.tokens;
  const size_t outputs = limits.outputs;
  const size_t float_rows = std::min<size_t>(8 * tokens, 512);
  const size_t results =
      std::max({2 * tokens * outputs, 4 * float_rows * outputs, 4096 * tokens, logits_bytes});
  return 2 * limits.weights + 32 * kMiB + results;
}

// Each choice of an expert has a row of inputs, of hidden values and of results, and its place in the order.
size_t estimate_experts(const WorkLimits& limits) {
  const ExpertLimits& experts = limits.experts;
  const size_t row = std::max(experts.width, experts.hidden) + 2 * experts.hidden + experts.width;
  const size_t streamed = saturating_subtract(round_up(experts.streamed_bytes, 32 * kMiB), 64 * kMiB);
  return (2 * row + 64) * limits.tokens * experts.used + streamed;
}

// Each of an H100's 132 multiprocessors keeps partial results of decoded rows, and of tiles of a prompt.
size_t estimate_attention(const HeadShape& shape) {
  const size_t group = shape.heads / std::max(shape.kv_heads, 1);
  return 132 * (12 * group + 3 * (128 + group)) * sizeof(float) * (shape.head_dim + 2);
}

class EstimatedCardSizes final : public DeviceSizes {
 public:
  DType activation_type() const override { return DType::kBF16; }

  size_t matrix_bytes(MatrixParts parts) const override {
    size_t bytes = 0;
    for (const WeightView& part : parts) {
      bytes += is_float_type(part.encoding)
                   ? stored_bytes(DType::kBF16, int64_t{part.rows.count} * part.columns.count)
                   : bytes_in_panels(part.encoding, part.rows.count, part.columns.count);
    }
    return bytes > kCudaBlockBytes / 2 ? round_up(bytes, kCudaBlockBytes) : bytes;
  }

  size_t expert_bytes(const ExpertShape& shape) const override {
    const auto aligned = [](size_t bytes) { return round_up(bytes, Arena::kAlignment); };
    return aligned(bytes_in_panels(shape.gate, shape.hidden, shape.width)) +
           aligned(bytes_in_panels(shape.up, shape.hidden, shape.width)) +
           aligned(bytes_in_panels(shape.down, shape.width, shape.hidden));
  }

  size_t workspace_bytes(const WorkLimits& limits) const override {
    constexpr size_t kRecurrentRowBytes = 1040;
    constexpr size_t kSmallArraysBytes = kMiB;
    const size_t logits = sizeof(float) * limits.logit_rows * limits.vocab_size;
    const size_t recurrent_heads = largest_need(limits.recurrence, &DeltaNetShape::value_heads);
    return logits + estimate_products(limits, logits) + estimate_experts(limits) +
           largest_need(limits.heads, estimate_attention) +
           kRecurrentRowBytes * recurrent_heads * limits.tokens + kSmallArraysBytes +
           cuda::sparse_workspace_bytes(limits) + cuda::streams_workspace_bytes(limits);
  }
};

}  // namespace

const DeviceSizes& estimated_cuda_sizes() {
  static const EstimatedCardSizes sizes;
  return sizes;
}

}  // namespace stoker
