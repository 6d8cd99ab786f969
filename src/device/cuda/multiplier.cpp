#include "device/cuda/multiplier.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"
#include "device/cuda/kernels/fp8.h"
#include "device/cuda/kernels/int8_product.h"
#include "device/cuda/kernels/rowwise.h"

namespace stoker::cuda {
namespace {

constexpr size_t kBf16Bytes = 2;

// Above these many tokens cuBLASLt wins: on dense weights, and even after unpacking quantised ones, sooner
// where the fused kernel cannot use Hopper's warpgroups.
constexpr int kMostFusedDense = 32;
constexpr int kMostFusedFp8 = 64;
constexpr int kMostFusedPacked = 1536;
constexpr int kMostFusedPackedByWarps = 256;

// The int8 product first converts all weights. That pays sooner where the product itself saves more.
constexpr int most_without_int8(const Queue& queue) { return queue.has_slow_float_sums ? 128 : 192; }

constexpr int kMostInvariantInParts = 256;  // For more tokens, writing all parts takes longer than folding.
constexpr int kMostPrefetchingTokens = 8;

// cuBLASLt wants a multiple of this many tokens beside their scales.
constexpr int kFp8TokenMultiple = 4;

// Rows of floats that there is always room for, counting each part of a product.
constexpr int kFloatRows = 512;

size_t sums_bytes(const WorkLimits& limits) {
  const size_t tokens = round_up(limits.tokens, kFp8TokenMultiple);
  const size_t outputs = limits.outputs;
  const size_t invariant_rows = limits.is_batch_invariant ? std::max<size_t>(tokens, kFloatRows) : 0;
  return std::max({tokens * outputs * kBf16Bytes, invariant_rows * outputs * sizeof(float),
                   std::min<size_t>(tokens * kMaxProductParts, kFloatRows) * outputs * sizeof(float),
                   tokens * std::min<size_t>(outputs, kMaxExperts) * sizeof(float),
                   sizeof(float) * limits.logit_rows * limits.vocab_size});
}

Weights fp8_input_shape(int tokens, int inputs, int scales_per_row) {
  return {nullptr, DType::kF8E4M3, round_up(tokens, kFp8TokenMultiple),
          inputs,  true,           {.per_row = scales_per_row}};
}

// Enough for a slice of a matrix in BF16, or for the inputs in FP8, or for both in int8. A matrix so narrow
// that its padding does not fit goes without int8.
size_t converted_bytes(const WorkLimits& limits) {
  if (limits.is_batch_invariant) return 0;
  const size_t inputs = int8_operand_bytes(limits.tokens + kPanelRows, limits.inputs);
  const size_t weights = converted_weights(limits);
  return std::max(weights * kBf16Bytes, weights * 5 / 4 + inputs);
}

int slice_rows(const GpuMatrix& matrix, const WorkLimits& limits) {
  return static_cast<int>(std::min<size_t>(matrix.outputs(), converted_weights(limits) / matrix.inputs()));
}

// Calls visit(segments, first_row) for slices of the matrix that can be converted at once.
void for_slices(std::span<const Weights> segments, const WorkLimits& limits, auto visit) {
  int rows = 0;
  for (const Weights& segment : segments) rows += segment.rows;
  const auto most_rows = static_cast<int>(converted_weights(limits) / segments.front().inputs);
  if (rows <= most_rows) return visit(segments, 0);
  for (int first_row = 0; const Weights& segment : segments) {
    const int slices = divide_up(segment.rows, most_rows / kPanelRows * kPanelRows);
    const int rows_each = round_up(divide_up(segment.rows, slices), kPanelRows);
    for (int done = 0; done < segment.rows; done += rows_each) {
      const Weights slice = rows_of(segment, {done, std::min(rows_each, segment.rows - done)});
      visit({&slice, 1}, first_row + done);
    }
    first_row += segment.rows;
  }
}

bool is_dense(std::span<const Weights> segments) {
  return segments.size() == 1 && segments.front().is_bf16_table();
}

// Memory would idle while the small kernels between two products run. So some of the next one's weights are
// fetched meanwhile. They are spread evenly, so that it then reads from L2 and from memory at once.
Prefetch prefetch_after(const GpuMatrix& matrix) {
  constexpr size_t kMostBytes = 24 * kMiB;        // Half of an H100's L2.
  constexpr size_t kLeastMatrixBytes = 8 * kMiB;  // A smaller one is in the rings before its input is ready.
  constexpr size_t kLineBytes = 128;
  const auto next = matrix.turn ? matrix.turn->next.lock() : nullptr;
  if (!next || next->bytes.size() < kLeastMatrixBytes) return {};
  const size_t pieces = std::min(next->bytes.size(), kMostBytes) / Prefetch::kPieceBytes;
  return {next->bytes.data(), static_cast<int>(pieces),
          static_cast<int>(next->bytes.size() / pieces / kLineBytes * kLineBytes)};
}

std::future<std::unique_ptr<Blas>> load_blas(const Queue& queue) {
  return std::async(std::launch::async, [=] {
    queue.select();
    return std::make_unique<Blas>(queue);
  });
}

}  // namespace

size_t Multiplier::workspace_bytes(const WorkLimits& limits) {
  return Blas::kWorkspaceBytes + sums_bytes(limits) + converted_bytes(limits);
}

Multiplier::Multiplier(const Queue& queue, const WorkLimits& limits)
    : queue_(queue),
      limits_(limits),
      loading_blas_(load_blas(queue)),
      sums_(allocate_on_gpu(queue, sums_bytes(limits))),
      converted_(allocate_on_gpu(queue, converted_bytes(limits))) {}

Blas& Multiplier::blas() {
  if (!blas_) blas_ = loading_blas_.get();
  return *blas_;
}

void Multiplier::note_turn(const GpuMatrix& matrix) {
  if (const auto last = std::exchange(last_turn_, matrix.turn).lock()) last->next = matrix.turn;
}

PartialSums Multiplier::multiply_beside(const Activations& input, const GpuMatrix& matrix) {
  STOKER_CHECK(input.rows <= kMostTokensBeside && matrix.outputs() <= limits_.outputs);
  note_turn(matrix);
  return multiply_fused(input, matrix, fused_shape(input, matrix), /*is_beside=*/true);
}

PartialSums Multiplier::multiply(const Activations& input, const GpuMatrix& matrix) {
  blas();  // At once, so that a start fails where it is missing.
  note_turn(matrix);
  if (queue_.is_batch_invariant) return multiply_fused(input, matrix, fused_shape(input, matrix));
  if (suits_fp8(input, matrix)) return multiply_in_fp8(input, matrix);
  if (suits_int8(input, matrix)) return multiply_in_int8(input, matrix);
  if (prefers_fused(input, matrix)) return multiply_fused(input, matrix, fused_shape(input, matrix));
  const DType type = sums_type(input, matrix);
  multiply_in_bf16(input, matrix.segments, {sums_.get(), type, matrix.outputs()});
  return {sums_.get(), type, 1, input.rows, matrix.outputs()};
}

// cuBLASLt adds the bias and applies GELU as it writes. Its GELU differs from the exact one by less than the
// rounding to BF16, except near zero, and there by under 0.0005.
void Multiplier::linear(const LinearArgs& args) {
  const auto& matrix = static_cast<const GpuMatrix&>(*args.weights);
  const bool is_fused_by_blas = args.bias != nullptr && args.nonlinearity != Nonlinearity::kTanh &&
                                is_dense(matrix.segments) && !queue_.is_batch_invariant &&
                                !prefers_fused(args.input, matrix);
  if (!is_fused_by_blas)
    return add_bias(queue_, {multiply(args.input, matrix), args.bias, args.nonlinearity, args.out});
  const int outputs = matrix.outputs();
  const Activations rounded_bias{sums_.get(), 1, outputs};
  add_bias(queue_, {.sums = {.data = args.bias, .rows = 1, .columns = outputs}, .out = rounded_bias});
  blas().multiply({.input = bf16_table(args.input),
                   .weights = matrix.segments.front(),
                   .out = static_cast<std::byte*>(args.out.data),
                   .out_type = DType::kBF16,
                   .out_columns = outputs,
                   .bias = rounded_bias.data,
                   .has_gelu = args.nonlinearity != Nonlinearity::kNone});
}

bool Multiplier::prefers_fused(const Activations& input, const GpuMatrix& matrix) const {
  const bool dense = is_dense(matrix.segments);
  const bool fits_unpacked = size_t{1} * matrix.outputs() * matrix.inputs() <= limits_.weights &&
                             matrix.outputs() <= limits_.outputs;
  if (!dense && !fits_unpacked) return true;
  const int most_fused = dense              ? kMostFusedDense
                         : queue_.is_hopper ? kMostFusedPacked
                                            : kMostFusedPackedByWarps;
  return input.rows <= most_fused && room_for_floats(input, matrix) > 0;
}

// Scores from which a choice is made stay floats: in BF16, a logit of 20 would be off by up to 0.06, and
// experts that are close would tie. Any matrix that is narrow enough counts as a router or a classifier.
DType Multiplier::sums_type(const Activations& input, const GpuMatrix& matrix) const {
  constexpr int kMostClasses = 256;
  const int outputs = matrix.outputs();
  const bool are_logits =
      (outputs == limits_.vocab_size || outputs == limits_.own_logits) && input.rows <= limits_.logit_rows;
  const int most_scores = limits_.experts.count > 0 ? kMaxExperts : kMostClasses;
  return are_logits || outputs <= most_scores ? DType::kF32 : DType::kBF16;
}

int Multiplier::room_for_floats(const Activations& input, const GpuMatrix& matrix) const {
  const size_t parts = sums_bytes(limits_) / (sizeof(float) * input.rows * matrix.outputs());
  return static_cast<int>(std::min<size_t>(kMaxProductParts, parts));
}

ProductShape Multiplier::fused_shape(const Activations& input, const GpuMatrix& matrix) const {
  return queue_.is_batch_invariant
             ? invariant_shape(input, matrix)
             : product_shape(queue_, input.rows, matrix.segments, {1, room_for_floats(input, matrix)});
}

// Every block of the fused kernel adds up its inputs in the same order, whatever its width. So only the parts
// must not depend on the tokens. They are those that suit a single one.
ProductShape Multiplier::invariant_shape(const Activations& input, const GpuMatrix& matrix) const {
  const int most_parts = matrix.outputs() <= limits_.outputs ? kMaxProductParts : 1;
  const int parts = product_shape(queue_, 1, matrix.segments, {1, most_parts}).parts;
  static_assert(kMostUnfoldedTokens * kMaxProductParts <= kFloatRows);
  if (input.rows <= kMostInvariantInParts && parts <= room_for_floats(input, matrix))
    return product_shape(queue_, input.rows, matrix.segments, {parts, parts});
  ProductShape shape = product_shape(queue_, input.rows, matrix.segments, {1, 1});
  // Wider blocks are faster, but fold in memory, which for each part takes as long as two panels' products.
  constexpr int kShortPartDepth = 8;
  if (queue_.is_hopper && parts > 1 && matrix.inputs() <= parts * kShortPartDepth * kPanelDepth) {
    shape = {kRegisterFoldTokens, most_product_panels(kRegisterFoldTokens, queue_.is_hopper), parts,
             queue_.shared_bytes_per_block};
  }
  shape.parts = parts;
  shape.is_folded = true;
  return shape;
}

PartialSums Multiplier::multiply_fused(const Activations& input, const GpuMatrix& matrix,
                                       const ProductShape& shape, bool is_beside) {
  const int parts = shape.is_folded ? 1 : shape.parts;
  // The sums of so few tokens take at most half of the room.
  static_assert(2 * kMostTokensBeside <= kFp8TokenMultiple);
  auto* sums = reinterpret_cast<float*>(sums_.get()) +
               (is_beside ? kMostTokensBeside * kMaxProductParts * limits_.outputs : 0);
  ProductArgs args{.input = input,
                   .sums = sums,
                   .sum_columns = matrix.outputs(),
                   .shape = shape,
                   .follows_sibling = is_beside,
                   .in_order = queue_.is_batch_invariant};
  const PartialSums result{sums, DType::kF32, parts, input.rows, matrix.outputs()};
  if (input.rows <= kMostPrefetchingTokens && queue_.is_hopper) args.prefetch = prefetch_after(matrix);
  if (mixed_product(queue_, args, matrix.segments)) return result;
  for (const Weights& segment : matrix.segments) {
    args.weights = segment;
    if (!queue_.overlaps_launches) {
      args.shape = product_shape(queue_, input.rows, {&segment, 1}, {parts, parts});
      args.shape.parts = shape.parts;
      args.shape.is_folded = shape.is_folded;
    }
    product(queue_, args);
    args.sums = sums += segment.rows;
    args.follows_sibling = true;
    args.prefetch = {};
  }
  return result;
}

void Multiplier::multiply_in_bf16(const Activations& input, std::span<const Weights> segments,
                                  const Sums& out) {
  const auto multiply_slice = [&](std::span<const Weights> slice, int first_row) {
    blas().multiply({bf16_table(input), as_bf16(slice), out.data + stored_bytes(out.type, first_row),
                     out.type, out.columns});
  };
  is_dense(segments) ? multiply_slice(segments, 0) : for_slices(segments, limits_, multiply_slice);
}

Weights Multiplier::as_bf16(std::span<const Weights> segments) {
  if (is_dense(segments)) return segments.front();
  Weights whole = bf16_table({converted_.get(), 0, segments.front().inputs});
  for (const Weights& segment : segments) {
    std::byte* out = whole.data + weight_bytes(whole);
    if (segment.is_bf16_table()) {
      check(
          cudaMemcpyAsync(out, segment.data, weight_bytes(segment), cudaMemcpyDeviceToDevice, queue_.stream),
          "copy weights");
    } else {
      unpack(queue_, segment, out);
    }
    whole.rows += segment.rows;
  }
  return whole;
}

// Whether the sums may be BF16, and have room.
bool Multiplier::is_inside_layer(const Activations& input, const GpuMatrix& matrix) const {
  return input.rows <= limits_.tokens && matrix.outputs() <= limits_.outputs &&
         sums_type(input, matrix) == DType::kBF16;
}

// Rounding to 8 bits is lost in the error of weights that have fewer, but would double that of Q8_0.
bool Multiplier::suits_int8(const Activations& input, const GpuMatrix& matrix) const {
  if (queue_.is_hopper || input.rows <= most_without_int8(queue_) || !is_inside_layer(input, matrix))
    return false;
  const Weights& largest = *std::ranges::max_element(matrix.segments, {}, &Weights::rows);
  const size_t bytes = int8_operand_bytes(input.rows, input.columns) +
                       int8_operand_bytes(slice_rows(matrix, limits_), input.columns);
  return strip_bytes(largest.type) <= strip_bytes(DType::kQ6_K) &&
         std::ranges::none_of(
             matrix.segments,
             [](const Weights& segment) { return segment.is_fp8_table() || segment.rows % 8 != 0; }) &&
         bytes <= converted_bytes(limits_);
}

PartialSums Multiplier::multiply_in_int8(const Activations& input, const GpuMatrix& matrix) {
  const int outputs = matrix.outputs();
  const int parts =
      int8_parts(queue_, input, slice_rows(matrix, limits_), std::max(room_for_floats(input, matrix), 1));
  for_slices(matrix.segments, limits_, [&](std::span<const Weights> slice, int first_row) {
    int8_product(queue_, input, slice, converted_.get(),
                 {sums_.get() + first_row * kBf16Bytes, outputs, parts});
  });
  return {sums_.get(), DType::kBF16, parts, input.rows, outputs};
}

bool Multiplier::suits_fp8(const Activations& input, const GpuMatrix& matrix) {
  if (input.rows <= kMostFusedFp8 || std::ranges::none_of(matrix.segments, &Weights::is_fp8_table) ||
      !is_inside_layer(input, matrix))
    return false;
  int first_row = 0;
  return std::ranges::all_of(matrix.segments, [&](const Weights& segment) {
    const int row = std::exchange(first_row, first_row + segment.rows);
    if (!segment.is_fp8_table()) return true;
    return (row | matrix.outputs()) % 8 == 0 && (queue_.is_hopper || segment.scales.per_row == 1) &&
           blas().can_multiply(fp8_product(input, segment, row, matrix.outputs()));
  });
}

// Only on Hopper can cuBLASLt apply a scale for each row.
BlasProduct Multiplier::fp8_product(const Activations& input, const Weights& segment, int first_row,
                                    int outputs) const {
  BlasProduct product{
      .input = placed(fp8_input_shape(input.rows, input.columns, segment.scales.per_row), converted_.get()),
      .weights = segment,
      .out = sums_.get() + first_row * kBf16Bytes,
      .out_type = DType::kBF16,
      .out_columns = outputs};
  if (!queue_.is_hopper) product.weights.scales.per_row = 0;
  return product;
}

PartialSums Multiplier::multiply_in_fp8(const Activations& input, const GpuMatrix& matrix) {
  const int outputs = matrix.outputs();
  int first_row = 0;
  for (const Weights& segment : matrix.segments) {
    if (segment.is_fp8_table()) {
      const BlasProduct product = fp8_product(input, segment, first_row, outputs);
      quantize_to_fp8(queue_, input, product.input);
      blas().multiply(product);
      if (product.weights.scales.per_row == 0)
        scale_sums(queue_, product.input, segment, product.out, outputs);
    } else {
      multiply_in_bf16(input, {&segment, 1}, {sums_.get() + first_row * kBf16Bytes, DType::kBF16, outputs});
    }
    first_row += segment.rows;
  }
  return {sums_.get(), DType::kBF16, 1, input.rows, outputs};
}

}  // namespace stoker::cuda
