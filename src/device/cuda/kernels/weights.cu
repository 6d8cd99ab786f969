#include "base/arithmetic.h"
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
  auto* fragments = reinterpret_cast<Fragment*>(strip_of<Floats>(job.out, strip_row, blockIdx.y));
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
  using S = Strip<Block>;
  const PackJob<Block> job = await_job<Block>(batch, Block::kLength);
  const Weights& out = job.out;
  const int lane = threadIdx.x % kWarpSize;
  const int strip_row = blockIdx.x * kStripsPerPanel + threadIdx.x / kWarpSize;
  const int first_input = blockIdx.y * kPanelDepth;
  const auto block_at = [&](int half, int input) -> const Block* {
    const int row = strip_row * kStripRows + half * 8 + lane / 4;
    if (row >= out.rows || input >= out.inputs) return nullptr;
    return job.stored + (size_t{1} * row * out.inputs + input) / Block::kLength;
  };
  std::byte* strip = strip_of<Block>(out, strip_row, blockIdx.y);

  uint32_t words[2 * S::kBits] = {};
#pragma unroll 1
  for (int quad = 0; quad < 2 * kStepsPerPanel; ++quad) {
    const int input = first_input + quad / 2 * 16 + lane % 4 * 2;
    const Block* block = block_at(quad % 2, input);
    for (int member = 0; block != nullptr && member < 4; ++member) {
      const uint32_t code =
          block->code(input % Block::kLength + member / 2 * 8 + member % 2) >> (S::kOddLevels ? 1 : 0);
      words[S::word_of(quad, S::kLowBits)] |= (code & ((1 << S::kLowBits) - 1))
                                              << S::shift_of(quad, S::kLowBits, member);
      if constexpr (S::kHighBits > 0) {
        words[2 * S::kLowBits + S::word_of(quad, S::kHighBits)] |=
            code >> S::kLowBits << S::shift_of(quad, S::kHighBits, member);
      }
    }
  }
  for (int i = 0; i < S::kBits; ++i) {
    reinterpret_cast<typename S::Codes*>(strip)[i * kWarpSize + lane] = {words[2 * i], words[2 * i + 1]};
  }

  typename S::SuperScales supers{};
  typename S::GroupScales groups{};
  for (int i = 0; i < 2 * S::kLaneGroups; ++i) {
    const int half = i / S::kLaneGroups;
    const int input = first_input + (lane % 4 * S::kLaneGroups + i % S::kLaneGroups) * Block::kGroup;
    const Block* block = block_at(half, input);
    if (block == nullptr) continue;
    const int group = input % Block::kLength / Block::kGroup;
    supers.at[half * S::kFields] = block->super_scale();
    groups.at[i * S::kFields] = block->scale(group);
    if constexpr (Block::kHasMin) {
      supers.at[half * S::kFields + 1] = block->super_min();
      groups.at[i * S::kFields + 1] = block->min(group);
    }
  }
  reinterpret_cast<typename S::SuperScales*>(strip + S::kSuperOffset)[S::super_index(lane)] = supers;
  if constexpr (S::kHasGroupScales) {
    reinterpret_cast<typename S::GroupScales*>(strip + S::kGroupOffset)[lane] = groups;
  }
}

// A strip as row-major BF16. The padding spreads the rows over the banks.
using UnpackedStrip = uint32_t[kStripRows][kPanelDepth / 2 + 4];

template <typename Block>
__device__ void unpack_strip(const std::byte* strip, int lane, UnpackedStrip& out) {
  const StripReader<Block> reader(strip, lane);
  Fragment fragments[kStepsPerPanel];
#pragma unroll
  for (int step = 0; step < kStepsPerPanel; step += 2) reader.read(step, fragments + step);
  const auto put = [&](int row, int pair, uint32_t bits) {
    out[row + lane / 4][pair + lane % 4] =
        bits_of(pair_of<__nv_bfloat162>(bits) * __float2bfloat162_rn(StripReader<Block>::kRestore));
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

// One block per panel, neighbours along the inputs, so that whole rows are written together.
template <typename Block>
__global__ void unpack_panels(Weights weights, __nv_bfloat16* out) {
  __shared__ __align__(16) UnpackedStrip strips[kStripsPerPanel];
  admit_next_kernel();
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int strip_row = blockIdx.y * kStripsPerPanel + warp;
  unpack_strip<Block>(strip_of<Block>(weights, strip_row, blockIdx.x), lane, strips[warp]);
  await_earlier_kernels();
  const int input = blockIdx.x * kPanelDepth + lane % 16 * kChunkNumbers;
#pragma unroll
  for (int row = lane / 16; row < kStripRows; row += 2) {
    const size_t out_row = strip_row * kStripRows + row;
    if (out_row < weights.rows && input < weights.inputs) {
      *reinterpret_cast<uint4*>(out + out_row * weights.inputs + input) =
          reinterpret_cast<const uint4*>(strips[warp][row])[lane % 16];
    }
  }
}

// Its row of the table. If there is none, this writes the block's `columns` as zeros and returns -1.
__device__ TokenId await_token(const Weights& table, const EmbedArgs& args, IndexRange columns) {
  await_earlier_kernels();
  admit_next_kernel();
  const TokenId row = resolve_token(args.tokens[blockIdx.x], args.token_table) - args.first_token;
  if (row >= 0 && row < table.rows) return row;
  for (int i = columns.first + threadIdx.x; i < min(columns.end(), table.inputs); i += blockDim.x)
    args.residual.row(blockIdx.x)[i] = 0;
  return -1;
}

// One warp per token and panel depth.
template <typename Block>
__global__ void embed_packed(Weights table, EmbedArgs args) {
  __shared__ UnpackedStrip strip;
  const TokenId token = await_token(table, args, {static_cast<int>(blockIdx.y) * kPanelDepth, kPanelDepth});
  if (token < 0) return;
  unpack_strip<Block>(strip_of<Block>(table, token / kStripRows, blockIdx.y), threadIdx.x, strip);
  const auto* row = reinterpret_cast<const __nv_bfloat16*>(strip[token % kStripRows]);
  for (int i = threadIdx.x; i < kPanelDepth; i += kWarpSize) {
    const int input = blockIdx.y * kPanelDepth + i;
    if (input < table.inputs) args.residual.row(blockIdx.x)[input] = __bfloat162float(row[i]) * args.scale;
  }
}

__global__ void embed_dense(Weights table, EmbedArgs args) {
  const TokenId token = await_token(table, args, {0, table.inputs});
  if (token < 0) return;
  const auto* row = reinterpret_cast<const __nv_bfloat16*>(table.data) + size_t{1} * token * table.inputs;
#pragma unroll 8
  for (int i = threadIdx.x; i < table.inputs; i += blockDim.x) {
    args.residual.row(blockIdx.x)[i] = __bfloat162float(row[i]) * args.scale;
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

size_t weight_bytes(const Weights& weights) {
  if (weights.is_row_major) return sizeof(__nv_bfloat16) * weights.rows * weights.inputs;
  const size_t strip_bytes = visit_strip_type(
      weights.type, []<typename Block>(std::type_identity<Block>) -> size_t { return Strip<Block>::kBytes; });
  const dim3 panels = panel_grid(weights);
  return strip_bytes * kStripsPerPanel * panels.x * panels.y;
}

void pack(const Queue& queue, const PackBatch& batch) {
  if (batch.stored_type == DType::kF32) return pack_floats<float>(queue, batch);
  if (batch.stored_type == DType::kF16) return pack_floats<__half>(queue, batch);
  if (batch.stored_type == DType::kBF16) return pack_floats<__nv_bfloat16>(queue, batch);
  visit_block_type(batch.stored_type, [&]<typename Block>(std::type_identity<Block>) {
    launch<pack_panels<Block>>(queue, panel_launch(batch), batch);
  });
}

void unpack(const Queue& queue, const Weights& weights, std::byte* out) {
  const dim3 panels = panel_grid(weights);
  visit_block_type(weights.type, [&]<typename Block>(std::type_identity<Block>) {
    launch<unpack_panels<Block>>(queue, {dim3(panels.y, panels.x), kPanelThreads}, weights,
                                 reinterpret_cast<__nv_bfloat16*>(out));
  });
}

void embed(const Queue& queue, const Weights& table, const EmbedArgs& args) {
  if (table.is_row_major) {
    return launch<embed_dense>(queue, {dim3(args.residual.rows), kElementThreads}, table, args);
  }
  visit_block_type(table.type, [&]<typename Block>(std::type_identity<Block>) {
    launch<embed_packed<Block>>(queue, {dim3(args.residual.rows, panel_grid(table).y), kWarpSize}, table,
                                args);
  });
}

}  // namespace stoker::cuda
