#include "base/arithmetic.h"
#include "device/cuda/kernels/int8_product.h"
#include "device/cuda/kernels/packed.cuh"
#include "device/cuda/kernels/reduce.cuh"

namespace stoker::cuda {
namespace {

// Adding this to a small number leaves it, rounded to a whole one, in the low bits of the float.
constexpr float kRounder = 0x1.8p23F;

struct Int8Operand {
  std::byte* codes;  // [rows, depth, kPanelDepth]
  float* scales;     // [depth, rows]
  int rows;
  int depth;

  Int8Operand(std::byte* place, int row_count, int inputs)
      : codes(place), rows(row_count), depth(divide_up(inputs, kPanelDepth)) {
    scales = reinterpret_cast<float*>(place + size_t{1} * rows * depth * kPanelDepth);
  }

  __device__ std::byte* group(int row, int index) const {
    return codes + (size_t{1} * row * depth + index) * kPanelDepth;
  }
};

// Some rows of an operand, and what their scales are multiplied by.
struct OperandPart {
  Weights from;
  Int8Operand to;
  int first_row;
  float factor;
};

// A lane's numbers of 16 rows by 128 inputs, after the turn. Their order is the same in both operands.
class TurnedStrip {
 public:
  // The tensor cores turn each step, and sums and differences of the steps do the rest.
  __device__ TurnedStrip(const Fragment (&steps)[kStepsPerPanel], int lane) {
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; ++step) {
      const uint32_t flip = (kStepSigns >> step & 1) != 0 ? kBothSigns : 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        SumFragment& sums = sums_[step][half];
        sums[0] = sums[1] = sums[2] = sums[3] = 0;
        const int column = 8 * half + lane / 4;
        multiply_add<__nv_bfloat16>(sums, steps[step], hadamard_pair(lane % 4 * 2, column) ^ flip,
                                    hadamard_pair(lane % 4 * 2 + 8, column) ^ flip);
      }
    }
#pragma unroll
    for (int distance = 1; distance < kStepsPerPanel; distance *= 2) {
#pragma unroll
      for (int i = 0; i < 8 * kStepsPerPanel; ++i) {
        if ((i / 8 & distance) != 0) continue;
        float& first = sums_[i / 8][i / 4 % 2][i % 4];
        float& second = sums_[i / 8 + distance][i / 4 % 2][i % 4];
        const float difference = first - second;
        first += second;
        second = difference;
      }
    }
  }

  // `half` is 0 for the lane's upper row. Returns the scale.
  __device__ float quantize(int half, uint4 (&chunks)[2]) const {
    const auto number = [&](int i) { return sums_[i / 4][i / 2 % 2][2 * half + i % 2]; };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) largest = fmaxf(largest, fabsf(number(i)));
    largest = reduce_lanes<4>(largest, Max{});
    const float inverse = largest > 0 ? __fdividef(127, largest) : 0;
    const auto code = [&](int i) { return __float_as_uint(fmaf(number(i), inverse, kRounder)); };
    const auto word = [&](int i) {
      return __byte_perm(__byte_perm(code(i), code(i + 1), 0x40), __byte_perm(code(i + 2), code(i + 3), 0x40),
                         0x5410);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i)
      chunks[i] = {word(16 * i), word(16 * i + 4), word(16 * i + 8), word(16 * i + 12)};
    // One NaN has become all of its group's numbers, and must reach the logits.
    return isnan(number(0)) ? NAN : largest / 127;
  }

 private:
  // Signs for the inputs, or a mean that is not zero would become an outlier itself. These spread it evenly.
  static constexpr uint32_t kInputSigns = 0x7888;
  static constexpr uint32_t kStepSigns = 0xe8;

  __device__ static uint32_t hadamard_pair(int row, int column) {
    const auto entry = [&](int at) {
      return 0x3f80U | ((__popc(at & column) ^ kInputSigns >> at) & 1) << 15;
    };
    return entry(row) | entry(row + 1) << 16;
  }

  SumFragment sums_[kStepsPerPanel][2];
};

// In place of a kind of strip, for BF16 rows as they lie.
struct Bf16Rows : PlainStrip {
  static constexpr float kRestore = 1;
};

template <typename Strip>
__device__ void load_steps(const Weights& from, int strip_row, int depth, int lane,
                           Fragment (&steps)[kStepsPerPanel]) {
  if constexpr (std::is_same_v<Strip, Bf16Rows>) {
    const auto pair = [&](int step, int slot) -> uint32_t {
      const FragmentPlace place(lane, step, slot, 0);
      const int row = strip_row * kStripRows + place.row;
      const int input = depth * kPanelDepth + place.input;
      if (row >= from.rows || input >= from.inputs) return 0;
      return reinterpret_cast<const uint32_t*>(from.data)[(size_t{1} * row * from.inputs + input) / 2];
    };
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; ++step)
      steps[step] = {pair(step, 0), pair(step, 1), pair(step, 2), pair(step, 3)};
  } else {
    const Strip strip(strip_of<Strip>(from, strip_row, depth), lane);
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; step += 2) strip.read(step, steps + step);
  }
}

// A warp for each strip of a panel. The grid is [some of the depth, rows of panels].
template <typename Strip>
__global__ __launch_bounds__(kStripsPerPanel* kWarpSize) void round_to_int8(OperandPart part) {
  admit_next_kernel();
  prepare_table_now<Strip>();
  await_earlier_kernels();
  const int lane = threadIdx.x % kWarpSize;
  const int strip_row = blockIdx.y * kStripsPerPanel + threadIdx.x / kWarpSize;
  for (int depth = blockIdx.x; depth < part.to.depth; depth += gridDim.x) {
    Fragment steps[kStepsPerPanel];
    load_steps<Strip>(part.from, strip_row, depth, lane, steps);
    const TurnedStrip turned(steps, lane);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 chunks[2];
      const float scale = turned.quantize(half, chunks);
      const int row = strip_row * kStripRows + 8 * half + lane / 4;
      if (row >= part.from.rows) continue;
      auto* group = reinterpret_cast<uint4*>(part.to.group(part.first_row + row, depth));
      group[lane % 4] = chunks[0];
      group[lane % 4 + 4] = chunks[1];
      part.to.scales[depth * part.to.rows + part.first_row + row] = scale * (Strip::kRestore * part.factor);
    }
  }
}

void round_operand(const Queue& queue, const OperandPart& part) {
  const auto round = [&]<typename Strip>(std::type_identity<Strip>) {
    const dim3 grid(depth_blocks<Strip>(part.from), divide_up(part.from.rows, kPanelRows));
    launch<round_to_int8<Strip>>(queue, {grid, kStripsPerPanel * kWarpSize}, part);
  };
  part.from.is_row_major ? round(std::type_identity<Bf16Rows>{}) : visit_strip_type(part.from.type, round);
}

// A block multiplies 128 tokens by 128 rows of weights, and each of its warps 64 by 32.
constexpr int kBlockRows = 128;
constexpr int kWarpTokens = 64;
constexpr int kWarpOutputs = 32;
constexpr int kInt8Threads = 8 * kWarpSize;
constexpr int kInt8Stages = 3;

using CodeTile = Tile<kBlockRows>;

// One group of inputs of both operands, tokens first. All stages' tiles come before their scales.
struct Int8Stage {
  static constexpr int kTilesBytes = 2 * CodeTile::kSlabBytes;
  static constexpr int kBytes = kTilesBytes + 2 * kBlockRows * sizeof(float);

  int index;

  __device__ CodeTile tile(int operand) const {
    return {shared_address(shared_memory) + index * kTilesBytes + operand * CodeTile::kSlabBytes};
  }

  __device__ float* scales(int operand) const {
    return reinterpret_cast<float*>(shared_memory + kInt8Stages * kTilesBytes) +
           (2 * index + operand) * kBlockRows;
  }
};
static_assert(kInt8Stages * Int8Stage::kBytes <= kLeastSharedBytes);

// One thread's share of the copies into a stage. Outputs past the end repeat the last. Tokens past it are
// left as they are, since their sums are dropped.
class StageFetcher {
 public:
  __device__ StageFetcher(const Int8Operand& input, const Int8Operand& weights, int first_token, int tokens,
                          int first_output)
      : tokens_(tokens) {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      // A warp's rows of weights are shuffled so that each lane ends up with eight neighbouring outputs.
      const int row = tile_row(i);
      const int output =
          row / kWarpOutputs * kWarpOutputs + row % 8 / 2 * 8 + row % kWarpOutputs / 8 * 2 + row % 2;
      codes_[0][i] = input.group(min(first_token + row, input.rows - 1), 0) + threadIdx.x % 8 * kChunkBytes;
      codes_[1][i] =
          weights.group(min(first_output + output, weights.rows - 1), 0) + threadIdx.x % 8 * kChunkBytes;
    }
    const bool is_input = threadIdx.x < kBlockRows;
    scale_stride_ = is_input ? input.rows : weights.rows;
    const int row = (is_input ? first_token : first_output) + threadIdx.x % kBlockRows;
    scale_ = (is_input ? input.scales : weights.scales) + min(row, scale_stride_ - 1);
  }

  __device__ void fetch(Int8Stage stage, int depth) const {
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        if (operand == 0 && i > 0 && tile_row(i) >= tokens_) break;
        start_chunk_copy(stage.tile(operand).chunk(tile_row(i), threadIdx.x % 8),
                         codes_[operand][i] + depth * kPanelDepth, true);
      }
    }
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(stage.scales(0) + threadIdx.x)),
        "l"(scale_ + depth * scale_stride_)
        : "memory");
  }

 private:
  static constexpr int kTurns = kBlockRows * 8 / kInt8Threads;

  __device__ static int tile_row(int turn) { return turn * (kInt8Threads / 8) + threadIdx.x / 8; }

  int tokens_;
  const std::byte* codes_[2][kTurns];
  const float* scale_;
  int scale_stride_;
};

__device__ void multiply_add_int8(int (&sum)[4], Fragment left, uint32_t right_low, uint32_t right_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_low), "r"(right_high));
}

// A lane's sums: for each 8 of the warp's tokens, one token by eight outputs.
using WarpSums = float[kWarpTokens / 8][8];

// The two halves of a block's warps take runs of 16 tokens in turns, so that they share a short tile evenly.
constexpr int kRunTokens = 16;
constexpr int kMostRuns = kWarpTokens / kRunTokens;
constexpr int kRunStride = kRunTokens * kBlockRows / kWarpTokens;

// The integer sums start at the bits of kRounder, and so need no conversion to be read as floats.
__device__ __forceinline__ void multiply_stage(WarpSums& sums, Int8Stage stage, int first_token, int runs,
                                               int first_output) {
  constexpr int kColumnTiles = kWarpOutputs / 8;
  const int lane = threadIdx.x % kWarpSize;
  uint4 weights[kColumnTiles][2];
#pragma unroll
  for (int i = 0; i < 2 * kColumnTiles; ++i)
    weights[i / 2][i % 2] =
        load_matrices(stage.tile(1).chunk(first_output + i / 2 * 8 + lane % 8, i % 2 * 4 + lane / 8));
  const auto output_scales =
      *reinterpret_cast<const Vector<float, 8>*>(stage.scales(1) + first_output + lane % 4 * 8);
#pragma unroll
  for (int tile = 0; tile < kMostRuns; ++tile) {
    const int first = first_token + kRunStride * tile;
    if (tile >= runs) break;
    int whole[kColumnTiles][4];
#pragma unroll
    for (auto& sum : whole) sum[0] = sum[1] = sum[2] = sum[3] = __float_as_int(kRounder);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const Fragment tokens = load_matrices(stage.tile(0).chunk(first + lane % 16, 2 * step + lane / 16));
#pragma unroll
      for (int i = 0; i < kColumnTiles; ++i) {
        const uint4 two_steps = weights[i][step / 2];
        multiply_add_int8(whole[i], tokens, step % 2 == 0 ? two_steps.x : two_steps.z,
                          step % 2 == 0 ? two_steps.y : two_steps.w);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = stage.scales(0)[first + 8 * half + lane / 4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scaled = fmaf(__int_as_float(whole[i / 2][2 * half + i % 2]), scale, -kRounder * scale);
        sums[2 * tile + half][i] = fmaf(scaled, output_scales.at[i], sums[2 * tile + half][i]);
      }
    }
  }
}

// The grid is [a few tiles of tokens, tiles of outputs, the other tokens by parts], so that blocks that run
// together share both operands in L2.
__global__ __launch_bounds__(kInt8Threads, 1) void multiply_int8(Int8Operand input, Int8Operand weights,
                                                                 Int8Sums out, int tile_tokens) {
  admit_next_kernel();
  await_earlier_kernels();
  const int first_token = (blockIdx.z / out.parts * gridDim.x + blockIdx.x) * tile_tokens;
  const int tokens = min(tile_tokens, input.rows - first_token);
  const int first_output = blockIdx.y * kBlockRows;
  if (tokens <= 0) return;
  const StageFetcher fetcher(input, weights, first_token, tokens, first_output);
  const int part = blockIdx.z % out.parts;
  const int first_depth = input.depth * part / out.parts;
  const int depths = input.depth * (part + 1) / out.parts - first_depth;
  const auto fetch = [&](int depth) {
    if (depth < depths) fetcher.fetch({depth % kInt8Stages}, first_depth + depth);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  for (int depth = 0; depth < kInt8Stages - 1; ++depth) fetch(depth);

  const int warp = uniform_warp_index();
  const int own_token = warp / 4 * kRunTokens;
  const int runs = divide_up(tokens - own_token, kRunStride);
  const int own_output = warp % 4 * kWarpOutputs;
  WarpSums sums = {};
#pragma unroll 1
  for (int depth = 0; depth < depths; ++depth) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kInt8Stages - 2) : "memory");
    __syncthreads();
    fetch(depth + kInt8Stages - 1);
    // With a constant, the compiler overlaps one run's products with the scaling of the one before.
    const auto multiply = [&](int count) {
      multiply_stage(sums, {depth % kInt8Stages}, own_token, count, own_output);
    };
    runs == kMostRuns       ? multiply(kMostRuns)
    : runs == kMostRuns - 1 ? multiply(kMostRuns - 1)
                            : multiply(runs);
  }

  const int lane = threadIdx.x % kWarpSize;
  const int output = first_output + own_output + lane % 4 * 8;
#pragma unroll
  for (int i = 0; i < kWarpTokens / 8; ++i) {
    const int token = first_token + own_token + i / 2 * kRunStride + i % 2 * 8 + lane / 4;
    if (token >= first_token + tokens || output >= weights.rows) continue;
    const auto pair = [&](int at) { return bf16_pair(sums[i][at], sums[i][at + 1]); };
    auto* row =
        reinterpret_cast<__nv_bfloat16*>(out.data) + (size_t{1} * part * input.rows + token) * out.columns;
    *reinterpret_cast<uint4*>(row + output) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

}  // namespace

// Costs are in a block's time for one stage.
int int8_parts(const Queue& queue, const Activations& input, int outputs, int most) {
  constexpr int kWaveCost = 8;  // To start, and to write the sums and read them again.
  const int blocks = divide_up(input.rows, kBlockRows) * divide_up(outputs, kBlockRows);
  const int depth = divide_up(input.columns, kPanelDepth);
  const auto cost = [&](int parts) {
    return divide_up(blocks * parts, queue.multiprocessors) * (divide_up(depth, parts) + kWaveCost);
  };
  int best = 1;
  for (int parts = 2; parts <= std::min(most, depth); ++parts) {
    if (cost(parts) < cost(best)) best = parts;
  }
  return best;
}

void int8_product(const Queue& queue, const Activations& input, std::span<const Weights> segments,
                  std::byte* scratch, const Int8Sums& sums) {
  int outputs = 0;
  for (const Weights& segment : segments) outputs += segment.rows;
  const Int8Operand tokens(scratch, input.rows, input.columns);
  const Int8Operand weights(scratch + int8_operand_bytes(input.rows, input.columns), outputs, input.columns);
  round_operand(queue, {bf16_table(input), tokens, 0, 1});
  for (int first_row = 0; const Weights& segment : segments) {
    round_operand(queue, {segment, weights, first_row, 1.0F / kPanelDepth});  // The turns multiply by 128.
    first_row += segment.rows;
  }
  const int token_tiles = divide_up(input.rows, kBlockRows);
  const int groups = divide_up(token_tiles, 8);
  const dim3 grid(divide_up(token_tiles, groups), divide_up(outputs, kBlockRows), groups * sums.parts);
  launch<multiply_int8>(queue, {grid, kInt8Threads, kInt8Stages * Int8Stage::kBytes}, tokens, weights, sums,
                        round_up(divide_up(input.rows, token_tiles), kRunTokens));
}

}  // namespace stoker::cuda
