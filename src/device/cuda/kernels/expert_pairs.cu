#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"
#include "device/cuda/kernels/activation.cuh"
#include "device/cuda/kernels/expert_pairs.h"
#include "device/cuda/kernels/packed.cuh"
#include "device/cuda/kernels/reduce.cuh"

namespace stoker::cuda {
namespace {

// A block sums a few runs of 16 rows, and several warps share each run along the inputs. With InOrder, a
// single warp adds up a run step by step, which gives the bits of the product for sorted tokens.
template <bool InOrder>
struct PairBlock {
  static constexpr int kWarps = InOrder ? 4 : 8;
  static constexpr int kUpSharers = InOrder ? 1 : kWarps / 2;
  static constexpr int kUpRuns = kWarps / 2 / kUpSharers;  // Of gate, and as many of up.
  static constexpr int kUpInFlight = InOrder ? 8 : 4;      // Strips of one warp.
  static constexpr int kDownInFlight = InOrder ? 5 : 3;
  static_assert(kPanelRows % (kUpRuns * kStripRows) == 0 &&
                    kPanelRows % (kWarps / (InOrder ? 1 : 2) * kStripRows) == 0,
                "the padding of panels keeps the last block within the matrix");

  // So many that, if possible, a warp asks for all of its weights at once.
  static int down_sharers(int hidden) {
    const auto wanted = static_cast<unsigned>(divide_up(hidden, kDownInFlight * kPanelDepth));
    return InOrder ? 1 : std::clamp(static_cast<int>(std::bit_ceil(wanted)), 2, kWarps);
  }
};

struct PairArgs {
  MixExpertsArgs mix;
  __nv_bfloat16* hidden;
  __nv_bfloat16* results;
  int down_sharers;  // A power of two, as are the rows.
  int down_rows;     // Of a block.
  int prefetching_blocks = 0;
};

// The product for sorted tokens passes its sums on in BF16.
__device__ float rounded(float sum) { return __bfloat162float(__float2bfloat16(sum)); }

// One warp's share of 16 rows times one token: every `sharers`th strip. Its first weights arrive while the
// kernel before still runs, and only then is `input` read.
template <typename Strip, bool InOrder, int... Batch>
__device__ __forceinline__ void sum_strips(const Weights& weights, int strip_row, int sharers,
                                           const __nv_bfloat16* input, float* out,
                                           std::integer_sequence<int, Batch...> /*in_flight*/) {
  const int lane = threadIdx.x % kWarpSize;
  const int depth = divide_up(weights.inputs, kPanelDepth);
  // The token would fill only one of the eight columns. So each column holds the inputs of one step,
  // unless the order matters: then all of them hold those of the step at hand.
  const int own_step = lane / 4;
  SumFragment sums[2] = {};
#pragma unroll 1
  for (int first = threadIdx.x / kWarpSize & (sharers - 1); first < depth;
       first += sizeof...(Batch) * sharers) {
    const Strip strips[] = {
        {strip_of<Strip>(weights, strip_row, min(first + Batch * sharers, depth - 1)), lane}...};
    await_earlier_kernels();
    const auto pair = [&](int index, int offset) {
      const int column = (first + index * sharers) * kPanelDepth + 16 * own_step + lane % 4 * 2 + offset;
      return column < weights.inputs ? *reinterpret_cast<const uint32_t*>(input + column) : 0;
    };
    const uint2 inputs[] = {{pair(Batch, 0), pair(Batch, 8)}...};
#pragma unroll
    for (int i = 0; i < sizeof...(Batch); ++i) {
      if (first + i * sharers >= depth) break;
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; step += 2) {
        Fragment fragments[2];
        strips[i].read(step, fragments);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const auto column = [&](uint32_t own) {
            return InOrder                ? __shfl_sync(kAllLanes, own, (step + j) * 4 + lane % 4)
                   : own_step == step + j ? own
                                          : 0;
          };
          multiply_add<__nv_bfloat16>(sums[InOrder ? 0 : j], fragments[j], column(inputs[i].x),
                                      column(inputs[i].y));
        }
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float own = sums[0][2 * half] + sums[0][2 * half + 1] + sums[1][2 * half] + sums[1][2 * half + 1];
    const float total = InOrder ? sums[0][2 * half] : reduce_lanes<4>(own, Add{});
    if (lane % 4 == 0) out[8 * half + lane / 4] = total * Strip::kRestore;
  }
}

// For one of the block's rows.
template <int Warps>
__device__ __forceinline__ float add_sharers(const float (&of_warp)[Warps][kStripRows], int sharers,
                                             int row) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Warps; ++i)
    sum += i < sharers ? of_warp[row / kStripRows * sharers + i][row % kStripRows] : 0;
  return sum;
}

// Zero without biases, or past their end. Asked for before the sums, so that it arrives meanwhile.
__device__ float bias_of(const float* biases, int expert, int rows, int row) {
  return biases != nullptr && row < rows ? biases[expert * rows + row] : 0;
}

// Where blocks run in several waves, memory would idle between them. So those of the first wave ask for the
// gate and up matrices of all the first token's experts, which lie side by side, each for one slice of every
// expert.
__device__ void prefetch_experts(const PairArgs& args) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (block >= args.prefetching_blocks || threadIdx.x >= gridDim.y) return;
  const ExpertWeights expert = args.mix.experts[args.mix.choices.data[threadIdx.x].expert];
  const int slice = static_cast<int>(expert.down - expert.gate) / args.prefetching_blocks / 128 * 128;
  if (slice > 0) prefetch_bytes(expert.gate + block * slice, slice);
}

// The grid is [hidden / rows of a block, used, tokens].
template <typename Strip, bool InOrder, typename Block = PairBlock<InOrder>>
__global__ __launch_bounds__(Block::kWarps* kWarpSize,
                             2) void expand_pairs(const __grid_constant__ PairArgs args) {
  constexpr int kRows = Block::kUpRuns * kStripRows;
  __shared__ float of_warp[Block::kWarps][kStripRows];
  const MixExpertsArgs& mix = args.mix;
  for (int i = threadIdx.x; i < mix.expert_count; i += blockDim.x) prefetch(mix.experts + i);
  prepare_table_now<Strip>();
  await_earlier_kernels();
  admit_next_kernel();  // Only now, so that the next kernel may read the choices at once.
  const int chosen = mix.choices.row(blockIdx.z)[blockIdx.y].expert;
  const ExpertWeights expert = mix.experts[chosen];
  prefetch_experts(args);
  if (expert.gate == nullptr) return;
  const int row = blockIdx.x * kRows + threadIdx.x % kRows;
  const float gate_bias = bias_of(mix.biases.gate, chosen, mix.shape.hidden, row);
  const float up_bias = bias_of(mix.biases.up, chosen, mix.shape.hidden, row);
  const int warp = threadIdx.x / kWarpSize;
  const Weights weights{.data = const_cast<std::byte*>(warp < Block::kWarps / 2 ? expert.gate : expert.up),
                        .inputs = mix.shape.width};
  sum_strips<Strip, InOrder>(weights, blockIdx.x * Block::kUpRuns + warp % Block::kUpRuns, Block::kUpSharers,
                             static_cast<const __nv_bfloat16*>(mix.input.data) + blockIdx.z * mix.shape.width,
                             of_warp[warp], std::make_integer_sequence<int, Block::kUpInFlight>{});
  __syncthreads();
  if (threadIdx.x >= kRows || row >= mix.shape.hidden) return;
  const float gate = rounded(add_sharers(of_warp, Block::kUpSharers, threadIdx.x) + gate_bias);
  const float up = rounded(add_sharers(of_warp, Block::kUpSharers, kRows + threadIdx.x) + up_bias);
  args.hidden[(blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden + row] =
      __float2bfloat16(gated(mix.activation, gate, up));
}

// The grid is [width / down_rows, used, tokens].
template <typename Strip, bool InOrder, typename Block = PairBlock<InOrder>>
__global__ __launch_bounds__(Block::kWarps* kWarpSize) void contract_pairs(
    const __grid_constant__ PairArgs args) {
  __shared__ float of_warp[Block::kWarps][kStripRows];
  admit_next_kernel();
  prepare_table_now<Strip>();
  const MixExpertsArgs& mix = args.mix;
  const ExpertChoice choice = mix.choices.row(blockIdx.z)[blockIdx.y];
  const Weights weights{.data = const_cast<std::byte*>(mix.experts[choice.expert].down),
                        .inputs = mix.shape.hidden};
  const int warp = threadIdx.x / kWarpSize;
  const int row = blockIdx.x * args.down_rows + (threadIdx.x & (args.down_rows - 1));
  const float bias = bias_of(mix.biases.down, choice.expert, mix.shape.width, row);
  if (weights.data != nullptr) {
    sum_strips<Strip, InOrder>(weights, (blockIdx.x * Block::kWarps + warp) >> (__ffs(args.down_sharers) - 1),
                               args.down_sharers,
                               args.hidden + (blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden,
                               of_warp[warp], std::make_integer_sequence<int, Block::kDownInFlight>{});
  }
  await_earlier_kernels();
  __syncthreads();
  if (threadIdx.x >= args.down_rows || row >= mix.shape.width) return;
  const float sum = add_sharers(of_warp, args.down_sharers, threadIdx.x);
  args.results[(blockIdx.y * gridDim.z + blockIdx.z) * mix.shape.width + row] =
      __float2bfloat16(weights.data != nullptr ? rounded(sum + bias) * choice.weight : 0);
}

template <bool InOrder>
void launch_pairs(const Queue& queue, const MixExpertsArgs& args, void* hidden, void* results) {
  using Block = PairBlock<InOrder>;
  const int sharers = Block::down_sharers(args.shape.hidden);
  PairArgs pairs{args, static_cast<__nv_bfloat16*>(hidden), static_cast<__nv_bfloat16*>(results), sharers,
                 Block::kWarps / sharers * kStripRows};
  const int up_blocks = divide_up(args.shape.hidden, Block::kUpRuns * kStripRows);
  // Two blocks fit a multiprocessor. What is prefetched must stay in L2 until it is used.
  constexpr int64_t kMostPrefetchedWeights = int64_t{20} << 20;
  const int blocks = up_blocks * args.choices.columns;
  const int64_t weights = int64_t{args.shape.hidden} * args.choices.columns * args.shape.width;
  if ((InOrder || blocks > 2 * queue.multiprocessors) && weights <= kMostPrefetchedWeights &&
      type_on_gpu(args.shape.gate) != DType::kBF16) {
    pairs.prefetching_blocks = std::min(queue.multiprocessors, blocks);
  }
  const auto shape = [&](int row_blocks) {
    return LaunchShape{dim3(row_blocks, args.choices.columns, args.choices.rows), Block::kWarps * kWarpSize};
  };
  visit_strip_type(type_on_gpu(args.shape.gate), [&]<typename Strip>(std::type_identity<Strip>) {
    launch<expand_pairs<Strip, InOrder>>(queue, shape(up_blocks), pairs);
  });
  visit_strip_type(type_on_gpu(args.shape.down), [&]<typename Strip>(std::type_identity<Strip>) {
    launch<contract_pairs<Strip, InOrder>>(queue, shape(divide_up(args.shape.width, pairs.down_rows)), pairs);
  });
}

}  // namespace

void mix_pairs(const Queue& queue, const MixExpertsArgs& args, void* hidden, void* results) {
  (queue.is_batch_invariant ? launch_pairs<true> : launch_pairs<false>)(queue, args, hidden, results);
}

}  // namespace stoker::cuda
