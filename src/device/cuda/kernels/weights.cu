#include "base/arithmetic.h"
#include "device/cuda/kernels/fp8.h"
#include "device/cuda/kernels/packed.cuh"

namespace stoker::cuda {
namespace {

constexpr int kPanelThreads = kStripsPerPanel * kWarpSize;
constexpr int kElementThreads = 256;

dim3 panel_grid(const Weights& weights) {
  return dim3(divide_up(weights.rows, kPanelRows), divide_up(weights.inputs, kPanelDepth));
}

template <typename Block>
struct PackJob {
  const Block* stored;
  Weights out;
};

// The grid's third dimension runs over the batch.
template <typename Block>
__device__ PackJob<Block> await_job(const PackBatch& batch, int block_length) {
  await_earlier_kernels();
  Weights out = batch.shape;
  out.data = batch.out[blockIdx.z];
  return {reinterpret_cast<const Block*>(batch.stored) +
              size_t{blockIdx.z} * out.rows * out.inputs / block_length,
          out};
}

template <typename Number>
__global__ void round_to_bf16(const __grid_constant__ PackBatch batch) {
  const auto [stored, out] = await_job<Number>(batch, 1);
  const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < size_t{1} * out.rows * out.inputs)
    reinterpret_cast<__nv_bfloat16*>(out.data)[i] = __float2bfloat16(static_cast<float>(stored[i]));
}

// One block per panel, here and below.
template <typename Number>
__global__ void pack_float_panels(const __grid_constant__ PackBatch batch) {
  const PackJob<Number> job = await_job<Number>(batch, 1);
  const int lane = threadIdx.x % kWarpSize;
  const int strip_row = blockIdx.x * kStripsPerPanel + threadIdx.x / kWarpSize;
  auto* fragments = reinterpret_cast<Fragment*>(strip_of<FloatStrip>(job.out, strip_row, blockIdx.y));
  for (int step = 0; step < kStepsPerPanel; ++step) {
    const auto pair = [&](int down, int across) {
      const int row = strip_row * kStripRows + lane / 4 + down;
      const int input = blockIdx.y * kPanelDepth + 16 * step + lane % 4 * 2 + across;
      if (row >= job.out.rows || input >= job.out.inputs) return 0U;
      const Number* numbers = job.stored + size_t{1} * row * job.out.inputs + input;
      return bits_of(__floats2bfloat162_rn(static_cast<float>(numbers[0]), static_cast<float>(numbers[1])));
    };
    fragments[step * kWarpSize + lane] = {pair(0, 0), pair(8, 0), pair(0, 8), pair(8, 8)};
  }
}

template <typename Block>
__global__ void pack_panels(const __grid_constant__ PackBatch batch) {
  using Strip = StripFor<Block>;
  const auto [stored, out] = await_job<Block>(batch, Block::kLength);
  const int strip_row = blockIdx.x * kStripsPerPanel + threadIdx.x / kWarpSize;
  const int depth = blockIdx.y;
  Strip::pack(StoredStrip<Block>{stored, out.rows, out.inputs, strip_row * kStripRows, depth * kPanelDepth,
                                 batch.factors[blockIdx.z]},
              strip_of<Strip>(out, strip_row, depth), threadIdx.x % kWarpSize);
}

// A strip as row-major BF16. The padding spreads the rows over the banks.
using UnpackedStrip = uint32_t[kStripRows][kPanelDepth / 2 + 4];

template <typename Strip>
__device__ void unpack_strip(const std::byte* strip, int lane, UnpackedStrip& out) {
  const Strip reader(strip, lane);
  Fragment fragments[kStepsPerPanel];
#pragma unroll
  for (int step = 0; step < kStepsPerPanel; step += 2) reader.read(step, fragments + step);
  __syncwarp();
  const auto put = [&](int row, int pair, uint32_t bits) {
    out[row + lane / 4][pair + lane % 4] =
        bits_of(pair_of<__nv_bfloat162>(bits) * __float2bfloat162_rn(Strip::kRestore));
  };
#pragma unroll
  for (int step = 0; step < kStepsPerPanel; ++step) {
    put(0, step * 8, fragments[step].x);
    put(8, step * 8, fragments[step].y);
    put(0, step * 8 + 4, fragments[step].z);
    put(8, step * 8 + 4, fragments[step].w);
  }
  __syncwarp();
}

// Neighbouring blocks take neighbours along the inputs, so that whole rows are written together.
template <typename Strip>
__global__ void unpack_panels(Weights weights, __nv_bfloat16* out) {
  admit_next_kernel();
  prepare_table_now<Strip>();
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  UnpackedStrip& strip = reinterpret_cast<UnpackedStrip*>(shared_memory)[warp];
  const int strip_row = blockIdx.y * kStripsPerPanel + warp;
  for (int depth = blockIdx.x; depth * kPanelDepth < weights.inputs; depth += gridDim.x) {
    unpack_strip<Strip>(strip_of<Strip>(weights, strip_row, depth), lane, strip);
    await_earlier_kernels();
    const int input = depth * kPanelDepth + lane % 16 * kChunkNumbers;
#pragma unroll
    for (int row = lane / 16; row < kStripRows; row += 2) {
      const size_t out_row = strip_row * kStripRows + row;
      if (out_row < weights.rows && input < weights.inputs) {
        *reinterpret_cast<uint4*>(out + out_row * weights.inputs + input) =
            reinterpret_cast<const uint4*>(strip[row])[lane % 16];
      }
    }
  }
}

// Its row of the table, or -1 if that has none. Then its embedding is zeros.
__device__ TokenId await_token(const Weights& table, const EmbedArgs& args) {
  await_earlier_kernels();
  admit_next_kernel();
  const TokenId row = resolve_token(args.tokens[blockIdx.x], args.token_table) - args.first_token;
  return row >= 0 && row < table.rows ? row : -1;
}

// One warp per token and panel depth.
template <typename Strip>
__global__ void embed_packed(Weights table, EmbedArgs args) {
  __shared__ UnpackedStrip strip;
  prepare_table_now<Strip>();
  const TokenId token = await_token(table, args);
  const auto* row = reinterpret_cast<const __nv_bfloat16*>(strip[max(token, 0) % kStripRows]);
  for (int depth = blockIdx.y; depth * kPanelDepth < table.inputs; depth += gridDim.y) {
    if (token >= 0)
      unpack_strip<Strip>(strip_of<Strip>(table, token / kStripRows, depth), threadIdx.x, strip);
    for (int i = threadIdx.x; i < min(kPanelDepth, table.inputs - depth * kPanelDepth); i += kWarpSize)
      args.residual.row(blockIdx.x)[depth * kPanelDepth + i] =
          token >= 0 ? __bfloat162float(row[i]) * args.scale : 0;
  }
}

__global__ void embed_rows(Weights table, EmbedArgs args) {
  const TokenId token = await_token(table, args);
  float* out = args.residual.row(blockIdx.x);
  const size_t first = size_t{1} * max(token, 0) * table.inputs;
  const float scale = args.scale;
  if (table.is_fp8_table()) {
    for (int i = threadIdx.x; i < table.inputs; i += blockDim.x) {
      const float number = e4m3_to_float(static_cast<uint8_t>(table.data[first + i]));
      out[fp8_input_at(i)] = token >= 0 ? number * table.scales.at(token, i) * scale : 0;
    }
    return;
  }
#pragma unroll 8
  for (int i = threadIdx.x; i < table.inputs; i += blockDim.x) {
    const float number = __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(table.data)[first + i]);
    out[i] = token >= 0 ? number * scale : 0;
  }
}

LaunchShape panel_launch(const PackBatch& batch) {
  const dim3 panels = panel_grid(batch.shape);
  return {dim3(panels.x, panels.y, batch.count), kPanelThreads};
}

template <typename Number>
void pack_floats(const Queue& queue, const PackBatch& batch) {
  if (!batch.shape.is_row_major) return launch<pack_float_panels<Number>>(queue, panel_launch(batch), batch);
  const size_t count = size_t{1} * batch.shape.rows * batch.shape.inputs;
  launch<round_to_bf16<Number>>(
      queue, {dim3(divide_up(count, kElementThreads), 1, batch.count), kElementThreads}, batch);
}

}  // namespace

void pack(const Queue& queue, const PackBatch& batch) {
  if (batch.shape.is_fp8_table()) return pack_fp8_rows(queue, batch);
  if (batch.stored_type == DType::kF32) return pack_floats<float>(queue, batch);
  if (batch.stored_type == DType::kF16) return pack_floats<__half>(queue, batch);
  if (batch.stored_type == DType::kBF16) return pack_floats<__nv_bfloat16>(queue, batch);
  visit_block_type(batch.stored_type, [&]<typename Block>(std::type_identity<Block>) {
    launch<pack_panels<Block>>(queue, panel_launch(batch), batch);
  });
}

void unpack(const Queue& queue, const Weights& weights, std::byte* out) {
  if (weights.is_fp8_table()) return widen_fp8_rows(queue, weights, out);
  visit_strip_type(weights.type, [&]<typename Strip>(std::type_identity<Strip>) {
    const dim3 grid(depth_blocks<Strip>(weights), panel_grid(weights).x);
    launch<unpack_panels<Strip>>(queue, {grid, kPanelThreads, kStripsPerPanel * int{sizeof(UnpackedStrip)}},
                                 weights, reinterpret_cast<__nv_bfloat16*>(out));
  });
}

void embed(const Queue& queue, const Weights& table, const EmbedArgs& args) {
  if (table.is_row_major)
    return launch<embed_rows>(queue, {dim3(args.residual.rows), kElementThreads}, table, args);
  visit_strip_type(table.type, [&]<typename Strip>(std::type_identity<Strip>) {
    launch<embed_packed<Strip>>(queue, {dim3(args.residual.rows, depth_blocks<Strip>(table)), kWarpSize},
                                table, args);
  });
}

}  // namespace stoker::cuda
