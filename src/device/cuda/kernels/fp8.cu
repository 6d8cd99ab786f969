#include <algorithm>

#include <cuda_fp8.h>

#include "base/arithmetic.h"
#include "device/cuda/kernels/fp8.h"
#include "device/cuda/kernels/reduce.cuh"
#include "device/cuda/kernels/strip_minifloats.cuh"

namespace stoker::cuda {
namespace {

constexpr int kFp8Threads = 256;
constexpr int kRunBytes = 16;  // A thread's share, within which the inputs are reordered.

using ByteRun = Vector<uint8_t, kRunBytes>;
using Bf16Chunk = Vector<__nv_bfloat16, kChunkNumbers>;

// The grid is [rows, runs of a row].
LaunchShape thread_for_each(int numbers, int rows, int columns) {
  return {dim3(rows, divide_up(columns, numbers * kFp8Threads)), kFp8Threads};
}

__device__ int own_column(int numbers) { return (blockIdx.y * kFp8Threads + threadIdx.x) * numbers; }

__device__ ByteRun& run_of(const Weights& table, int row, int column) {
  return *reinterpret_cast<ByteRun*>(table.data + size_t{1} * row * table.inputs + column);
}

template <typename Block>
__global__ void reorder_fp8(const Block* stored, Weights out) {
  await_earlier_kernels();
  const int column = own_column(kRunBytes);
  if (column >= out.inputs) return;
  const Block& block = stored[(size_t{blockIdx.x} * out.inputs + column) / Block::kLength];
  ByteRun run;
#pragma unroll
  for (int i = 0; i < kRunBytes; ++i) run.at[i] = block.code(column % Block::kLength + fp8_input_at(i));
  run_of(out, blockIdx.x, column) = run;
  if (column % kPanelDepth == 0) out.scales.at(blockIdx.x, column) = block.float_scale(0);
}

__global__ void widen_fp8(Weights weights, __nv_bfloat16* out) {
  admit_next_kernel();
  await_earlier_kernels();
  const int column = own_column(kRunBytes);
  if (column >= weights.inputs) return;
  const ByteRun run = run_of(weights, blockIdx.x, column);
  const float scale = weights.scales.at(blockIdx.x, column);
  Bf16Chunk chunks[2];
#pragma unroll
  for (int i = 0; i < kRunBytes; ++i) {
    const float number = __half2float(__nv_cvt_fp8_to_halfraw(run.at[i], __NV_E4M3));
    chunks[fp8_input_at(i) / kChunkNumbers].at[fp8_input_at(i) % kChunkNumbers] =
        __float2bfloat16(number * scale);
  }
  auto* own = reinterpret_cast<Bf16Chunk*>(out + size_t{blockIdx.x} * weights.inputs + column);
  own[0] = chunks[0];
  own[1] = chunks[1];
}

// Sixteen inputs of a token.
struct InputRun {
  alignas(uint4) uint32_t pairs[kRunBytes / 2] = {};

  __device__ InputRun(const Activations& input, int token, int column) {
    if (token >= input.rows || column >= input.columns) return;
    const auto* chunks =
        static_cast<const uint4*>(input.data) + (size_t{1} * token * input.columns + column) / 8;
    *reinterpret_cast<uint4*>(pairs) = chunks[0];
    *reinterpret_cast<uint4*>(pairs + 4) = chunks[1];
  }

  // The bits of magnitudes are in their order, with NaN on top, which thus reaches the scale.
  __device__ uint32_t largest_bits() const {
    uint32_t most = 0;
#pragma unroll
    for (const uint32_t pair : pairs) most = __vmaxu2(most, pair & ~kBothSigns);
    return max(most << 16, most & 0xffff0000);
  }

  __device__ float at(int i) const {
    return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000);
  }

  __device__ ByteRun quantized(float scale) const {
    const float inverse = scale > 0 ? __fdividef(1, scale) : 0;
    ByteRun run;
#pragma unroll
    for (int i = 0; i < kRunBytes; i += 2) {
      const float2 two{at(fp8_input_at(i)) * inverse, at(fp8_input_at(i + 1)) * inverse};
      *reinterpret_cast<uint16_t*>(run.at + i) = __nv_cvt_float2_to_fp8x2(two, __NV_SATFINITE, __NV_E4M3);
    }
    return run;
  }
};

__device__ float scale_for(uint32_t largest_bits) { return __uint_as_float(largest_bits) / kLargestE4M3; }

// One block for each token. What does not fit the registers is read twice.
__global__ __launch_bounds__(1024) void quantize_tokens(Activations input, Weights out) {
  admit_next_kernel();
  await_earlier_kernels();
  const int token = blockIdx.x;
  const int first = threadIdx.x * kRunBytes;
  const int stride = blockDim.x * kRunBytes;
  const InputRun run(input, token, first);
  uint32_t largest = run.largest_bits();
  for (int column = first + stride; column < out.inputs; column += stride)
    largest = max(largest, InputRun(input, token, column).largest_bits());
  const float scale = scale_for(reduce_block(largest, Max{}));
  if (first == 0) out.scales.at(token, 0) = scale;
  if (first < out.inputs) run_of(out, token, first) = run.quantized(scale);
  for (int column = first + stride; column < out.inputs; column += stride)
    run_of(out, token, column) = InputRun(input, token, column).quantized(scale);
}

__global__ void quantize_groups(Activations input, Weights out) {
  admit_next_kernel();
  await_earlier_kernels();
  const int column = own_column(kRunBytes);
  const InputRun run(input, blockIdx.x, column);
  const float scale = scale_for(reduce_lanes<kPanelDepth / kRunBytes>(run.largest_bits(), Max{}));
  if (column >= out.inputs) return;
  if (column % kPanelDepth == 0) out.scales.at(blockIdx.x, column) = scale;
  run_of(out, blockIdx.x, column) = run.quantized(scale);
}

__global__ void scale_fp8_sums(Weights input, Weights weights, __nv_bfloat16* sums, int sum_columns) {
  admit_next_kernel();
  await_earlier_kernels();
  const int column = own_column(kChunkNumbers);
  if (column >= weights.rows) return;
  auto& place = *reinterpret_cast<Bf16Chunk*>(sums + size_t{blockIdx.x} * sum_columns + column);
  Bf16Chunk chunk = place;
  const float of_token = input.scales.at(blockIdx.x, 0);
#pragma unroll
  for (int i = 0; i < kChunkNumbers; ++i)
    chunk.at[i] =
        __float2bfloat16(__bfloat162float(chunk.at[i]) * of_token * weights.scales.at(column + i, 0));
  place = chunk;
}

}  // namespace

void pack_fp8_rows(const Queue& queue, const PackBatch& batch) {
  const LaunchShape shape = thread_for_each(kRunBytes, batch.shape.rows, batch.shape.inputs);
  if (batch.stored_type == DType::kF8G64) {
    launch<reorder_fp8<BlockF8G64>>(queue, shape, reinterpret_cast<const BlockF8G64*>(batch.stored),
                                    batch.shape);
  } else {
    launch<reorder_fp8<BlockF8G32>>(queue, shape, reinterpret_cast<const BlockF8G32*>(batch.stored),
                                    batch.shape);
  }
}

void widen_fp8_rows(const Queue& queue, const Weights& weights, std::byte* out) {
  launch<widen_fp8>(queue, thread_for_each(kRunBytes, weights.rows, weights.inputs), weights,
                    reinterpret_cast<__nv_bfloat16*>(out));
}

void quantize_to_fp8(const Queue& queue, const Activations& input, const Weights& out) {
  if (out.scales.per_row > 1)
    return launch<quantize_groups>(queue, thread_for_each(kRunBytes, out.rows, out.inputs), input, out);
  const int threads = std::min(round_up(out.inputs / kRunBytes, kWarpSize), 1024);
  launch<quantize_tokens>(queue, {dim3(out.rows), threads}, input, out);
}

void scale_sums(const Queue& queue, const Weights& input, const Weights& weights, std::byte* sums,
                int sum_columns) {
  launch<scale_fp8_sums>(queue, thread_for_each(kChunkNumbers, input.rows, weights.rows), input, weights,
                         reinterpret_cast<__nv_bfloat16*>(sums), sum_columns);
}

}  // namespace stoker::cuda
