#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"
#include "device/cuda/kernels/activation.cuh"
#include "device/cuda/kernels/expert_pairs.h"
#include "device/cuda/kernels/packed.cuh"
#include "device/cuda/kernels/ranking.cuh"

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

struct ExpandArgs {
  MixExpertsArgs mix;
  __nv_bfloat16* hidden;
  int prefetching_blocks = 0;
  int down_slice_bytes = 0;  // Of its expert's down matrix, that each block brings into L2.
};

struct ContractArgs {
  MixExpertsArgs mix;
  PartialSums shared;
  const __nv_bfloat16* hidden;
  __nv_bfloat16* results;
  int sharers;  // A power of two, as are the rows.
  int rows;     // Of a block.
};

// From L2, since these kernels may read it without having waited.
__device__ ExpertChoice choice_of(const MixExpertsArgs& mix, int token, int place) {
  const ExpertChoice* choice = mix.choices.row(token) + place;
  return {__ldcg(&choice->expert), __ldcg(&choice->weight)};
}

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
__device__ void prefetch_experts(const ExpandArgs& args) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (block >= args.prefetching_blocks || threadIdx.x >= gridDim.y) return;
  const ExpertWeights expert = args.mix.experts[choice_of(args.mix, 0, threadIdx.x).expert];
  const int slice = static_cast<int>(expert.down - expert.gate) / args.prefetching_blocks / 128 * 128;
  if (slice > 0) prefetch_bytes(expert.gate + block * slice, slice);
}

// The grid is [hidden / rows of a block, used, tokens].
template <typename Strip, bool InOrder, typename Block = PairBlock<InOrder>>
__global__ __launch_bounds__(Block::kWarps* kWarpSize,
                             2) void expand_rows(const __grid_constant__ ExpandArgs args) {
  constexpr int kRows = Block::kUpRuns * kStripRows;
  __shared__ float of_warp[Block::kWarps][kStripRows];
  const MixExpertsArgs& mix = args.mix;
  for (int i = threadIdx.x; i < mix.expert_count; i += blockDim.x) prefetch(mix.experts + i);
  prepare_table_now<Strip>();
  // The choices are made after this wait, or already when a shared expert's product admits this kernel.
  if (!mix.shared) await_earlier_kernels();
  admit_next_kernel();  // Only now, so that the next kernel may read the choices at once.
  const int chosen = choice_of(mix, blockIdx.z, blockIdx.y).expert;
  const ExpertWeights expert = mix.experts[chosen];
  prefetch_experts(args);
  if (expert.gate == nullptr) return await_earlier_kernels();
  const int row = blockIdx.x * kRows + threadIdx.x % kRows;
  const float gate_bias = bias_of(mix.biases.gate, chosen, mix.shape.hidden, row);
  const float up_bias = bias_of(mix.biases.up, chosen, mix.shape.hidden, row);
  const int warp = threadIdx.x / kWarpSize;
  const Weights weights{.data = const_cast<std::byte*>(warp < Block::kWarps / 2 ? expert.gate : expert.up),
                        .inputs = mix.shape.width};
  sum_strips<Strip, InOrder>(weights, blockIdx.x * Block::kUpRuns + warp % Block::kUpRuns, Block::kUpSharers,
                             static_cast<const __nv_bfloat16*>(mix.input.data) + blockIdx.z * mix.shape.width,
                             of_warp[warp], std::make_integer_sequence<int, Block::kUpInFlight>{});
  if (threadIdx.x == 0 && args.down_slice_bytes > 0)
    prefetch_bytes(expert.down + blockIdx.x * args.down_slice_bytes, args.down_slice_bytes);
  __syncthreads();
  if (threadIdx.x >= kRows || row >= mix.shape.hidden) return;
  const float gate = rounded(add_sharers(of_warp, Block::kUpSharers, threadIdx.x) + gate_bias);
  const float up = rounded(add_sharers(of_warp, Block::kUpSharers, kRows + threadIdx.x) + up_bias);
  args.hidden[(blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden + row] =
      __float2bfloat16(gated(mix.activation, gate, up));
}

// The grid is [width / rows of a block, used, tokens].
template <typename Strip, bool InOrder, typename Block = PairBlock<InOrder>>
__global__ __launch_bounds__(Block::kWarps* kWarpSize) void contract_rows(
    const __grid_constant__ ContractArgs args) {
  __shared__ float of_warp[Block::kWarps][kStripRows];
  admit_next_kernel();
  prepare_table_now<Strip>();
  const MixExpertsArgs& mix = args.mix;
  const ExpertChoice choice = choice_of(mix, blockIdx.z, blockIdx.y);
  const Weights weights{.data = const_cast<std::byte*>(mix.experts[choice.expert].down),
                        .inputs = mix.shape.hidden};
  const int warp = threadIdx.x / kWarpSize;
  const int row = blockIdx.x * args.rows + (threadIdx.x & (args.rows - 1));
  const float bias = bias_of(mix.biases.down, choice.expert, mix.shape.width, row);
  if (weights.data != nullptr) {
    sum_strips<Strip, InOrder>(weights, (blockIdx.x * Block::kWarps + warp) >> (__ffs(args.sharers) - 1),
                               args.sharers,
                               args.hidden + (blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden,
                               of_warp[warp], std::make_integer_sequence<int, Block::kDownInFlight>{});
  }
  await_earlier_kernels();
  const bool has_result = threadIdx.x < args.rows && row < mix.shape.width;
  const bool has_shared = has_result && blockIdx.y == 0 && args.shared.data != nullptr;
  const float of_shared = has_shared ? sum_at(args.shared, blockIdx.z, row) : 0;
  __syncthreads();
  if (!has_result) return;
  const auto store = [&](int part, float result) {
    args.results[(part * gridDim.z + blockIdx.z) * mix.shape.width + row] = __float2bfloat16(result);
  };
  const float sum = add_sharers(of_warp, args.sharers, threadIdx.x);
  store(blockIdx.y, weights.data != nullptr ? rounded(sum + bias) * choice.weight : 0);
  if (has_shared) store(gridDim.y, of_shared);
}

template <bool InOrder>
LaunchShape pair_grid(const MixExpertsArgs& args, int row_blocks) {
  return {dim3(row_blocks, args.choices.columns, args.choices.rows), PairBlock<InOrder>::kWarps * kWarpSize};
}

template <bool InOrder>
void launch_expand(const Queue& queue, ExpandArgs args) {
  const ExpertShape& shape = args.mix.shape;
  const int used = args.mix.choices.columns;
  const int row_blocks = divide_up(shape.hidden, PairBlock<InOrder>::kUpRuns * kStripRows);
  // What is prefetched must stay in L2 until it is used.
  constexpr int64_t kMostPrefetchedWeights = int64_t{20} << 20;
  if (int64_t{shape.hidden} * used * shape.width <= kMostPrefetchedWeights &&
      type_on_gpu(shape.gate) != DType::kBF16) {
    // Two blocks fit a multiprocessor.
    if (InOrder || row_blocks * used > 2 * queue.multiprocessors)
      args.prefetching_blocks = std::min(queue.multiprocessors, row_blocks * used);
    args.down_slice_bytes = static_cast<int>(weight_bytes(ExpertLayout(shape).down) / row_blocks / 128 * 128);
  }
  visit_strip_type(type_on_gpu(shape.gate), [&]<typename Strip>(std::type_identity<Strip>) {
    launch<expand_rows<Strip, InOrder>>(queue, pair_grid<InOrder>(args.mix, row_blocks), args);
  });
}

template <bool InOrder>
void launch_contract(const Queue& queue, ContractArgs args) {
  const ExpertShape& shape = args.mix.shape;
  args.sharers = PairBlock<InOrder>::down_sharers(shape.hidden);
  args.rows = PairBlock<InOrder>::kWarps / args.sharers * kStripRows;
  visit_strip_type(type_on_gpu(shape.down), [&]<typename Strip>(std::type_identity<Strip>) {
    launch<contract_rows<Strip, InOrder>>(
        queue, pair_grid<InOrder>(args.mix, divide_up(shape.width, args.rows)), args);
  });
}

}  // namespace

void expand_pairs(const Queue& queue, const MixExpertsArgs& args, void* hidden) {
  (queue.is_batch_invariant ? launch_expand<true>
                            : launch_expand<false>)(queue, {args, static_cast<__nv_bfloat16*>(hidden)});
}

void contract_pairs(const Queue& queue, const MixExpertsArgs& args, const PartialSums& shared, void* hidden,
                    void* results) {
  (queue.is_batch_invariant
       ? launch_contract<true>
       : launch_contract<false>)(queue, {args, shared, static_cast<__nv_bfloat16*>(hidden),
                                         static_cast<__nv_bfloat16*>(results)});
}

}  // namespace stoker::cuda
