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

constexpr int kPairWarps = 8;

// A block sums a few runs of 16 rows, and several warps share each run along the inputs.
constexpr int kUpSharers = kPairWarps / 2;
constexpr int kDownInFlight = 3;  // Strips of one warp.

// So many that, if possible, a warp asks for all of its weights at once.
int down_sharers(int hidden) {
  const auto wanted = static_cast<unsigned>(divide_up(hidden, kDownInFlight * kPanelDepth));
  return std::clamp(static_cast<int>(std::bit_ceil(wanted)), 2, kPairWarps);
}

struct PairArgs {
  MixExpertsArgs mix;
  __nv_bfloat16* hidden;
  __nv_bfloat16* results;
  int down_sharers;  // A power of two, as are the rows.
  int down_rows;     // Of a block.
  int prefetching_blocks = 0;
};

// One warp's share of 16 rows times one token: every `sharers`th strip. Its first weights arrive while the
// kernel before still runs, and only then is `input` read.
template <typename Strip, int... Batch>
__device__ __forceinline__ void sum_strips(const Weights& weights, int strip_row, int sharers,
                                           const __nv_bfloat16* input, float* out,
                                           std::integer_sequence<int, Batch...> /*in_flight*/) {
  const int lane = threadIdx.x % kWarpSize;
  const int depth = divide_up(weights.inputs, kPanelDepth);
  // The token would fill only one of the eight columns. So each column holds the inputs of one step.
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
          const uint2 column = own_step == step + j ? inputs[i] : uint2{};
          multiply_add<__nv_bfloat16>(sums[j], fragments[j], column.x, column.y);
        }
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float own = sums[0][2 * half] + sums[0][2 * half + 1] + sums[1][2 * half] + sums[1][2 * half + 1];
    const float total = reduce_lanes<4>(own, Add{});
    if (lane % 4 == 0) out[8 * half + lane / 4] = total * Strip::kRestore;
  }
}

__device__ __forceinline__ float add_sharers(const float (*of_warp)[kStripRows], int sharers, int run,
                                             int row) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPairWarps; ++i) sum += i < sharers ? of_warp[run * sharers + i][row] : 0;
  return sum;
}

// Zero without biases, or past their end. Asked for before the sums, so that it arrives meanwhile.
__device__ float bias_of(const float* biases, int expert, int rows, int row) {
  return biases != nullptr && row < rows ? biases[expert * rows + row] : 0;
}

// Where blocks run in several waves, memory would idle between them. So those of the first wave ask for the
// gate and up matrices of all the first token's experts, which lie side by side, each for one slice of every
// expert.
__device__ void prefetch_experts([[maybe_unused]] const PairArgs& args) {
#if __CUDA_ARCH__ >= 900
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (block >= args.prefetching_blocks || threadIdx.x >= gridDim.y) return;
  const ExpertWeights expert = args.mix.experts[args.mix.choices.data[threadIdx.x].expert];
  const int slice = static_cast<int>(expert.down - expert.gate) / args.prefetching_blocks / 128 * 128;
  if (slice > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(expert.gate + block * slice), "r"(slice));
#endif
}

// The grid is [hidden / 16, used, tokens].
template <typename Strip>
__global__ __launch_bounds__(kPairWarps* kWarpSize,
                             2) void expand_pairs(const __grid_constant__ PairArgs args) {
  __shared__ float of_warp[kPairWarps][kStripRows];
  const MixExpertsArgs& mix = args.mix;
  for (int i = threadIdx.x; i < mix.expert_count; i += blockDim.x) prefetch(mix.experts + i);
  prepare_table_now<Strip>();
  await_earlier_kernels();
  admit_next_kernel();  // Only now, so that the next kernel may read the choices at once.
  const int chosen = mix.choices.row(blockIdx.z)[blockIdx.y].expert;
  const ExpertWeights expert = mix.experts[chosen];
  prefetch_experts(args);
  if (expert.gate == nullptr) return;
  const int row = blockIdx.x * kStripRows + threadIdx.x % kStripRows;
  const float gate_bias = bias_of(mix.biases.gate, chosen, mix.shape.hidden, row);
  const float up_bias = bias_of(mix.biases.up, chosen, mix.shape.hidden, row);
  const int warp = threadIdx.x / kWarpSize;
  const Weights weights{.data = const_cast<std::byte*>(warp < kUpSharers ? expert.gate : expert.up),
                        .inputs = mix.shape.width};
  sum_strips<Strip>(weights, blockIdx.x, kUpSharers,
                    static_cast<const __nv_bfloat16*>(mix.input.data) + blockIdx.z * mix.shape.width,
                    of_warp[warp], std::make_integer_sequence<int, 4>{});
  __syncthreads();
  if (threadIdx.x >= kStripRows || row >= mix.shape.hidden) return;
  const float gate = add_sharers(of_warp, kUpSharers, 0, threadIdx.x) + gate_bias;
  const float up = add_sharers(of_warp, kUpSharers, 1, threadIdx.x) + up_bias;
  args.hidden[(blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden + row] =
      __float2bfloat16(gated(mix.activation, gate, up));
}

// The grid is [width / down_rows, used, tokens].
template <typename Strip>
__global__ __launch_bounds__(kPairWarps* kWarpSize) void contract_pairs(
    const __grid_constant__ PairArgs args) {
  static_assert(kPanelRows % (kPairWarps / 2 * kStripRows) == 0,
                "the padding of panels keeps the last block within the matrix");
  __shared__ float of_warp[kPairWarps][kStripRows];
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
    sum_strips<Strip>(weights, (blockIdx.x * kPairWarps + warp) >> (__ffs(args.down_sharers) - 1),
                      args.down_sharers,
                      args.hidden + (blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden, of_warp[warp],
                      std::make_integer_sequence<int, kDownInFlight>{});
  }
  await_earlier_kernels();
  __syncthreads();
  if (threadIdx.x >= args.down_rows || row >= mix.shape.width) return;
  const float sum =
      add_sharers(of_warp, args.down_sharers, threadIdx.x / kStripRows, threadIdx.x % kStripRows);
  args.results[(blockIdx.y * gridDim.z + blockIdx.z) * mix.shape.width + row] =
      __float2bfloat16(weights.data != nullptr ? (sum + bias) * choice.weight : 0);
}

}  // namespace

void mix_pairs(const Queue& queue, const MixExpertsArgs& args, void* hidden, void* results) {
  const int sharers = down_sharers(args.shape.hidden);
  PairArgs pairs{args, static_cast<__nv_bfloat16*>(hidden), static_cast<__nv_bfloat16*>(results), sharers,
                 kPairWarps / sharers * kStripRows};
  // Two blocks fit a multiprocessor. What is prefetched must stay in L2 until it is used.
  constexpr int64_t kMostPrefetchedWeights = int64_t{20} << 20;
  const int64_t rows = int64_t{args.shape.hidden} * args.choices.columns;
  if (rows > 2 * queue.multiprocessors * kStripRows && rows * args.shape.width <= kMostPrefetchedWeights &&
      type_on_gpu(args.shape.gate) != DType::kBF16) {
    pairs.prefetching_blocks = queue.multiprocessors;
  }
  const auto shape = [&](int blocks) {
    return LaunchShape{dim3(blocks, args.choices.columns, args.choices.rows), kPairWarps * kWarpSize};
  };
  visit_strip_type(type_on_gpu(args.shape.gate), [&]<typename Strip>(std::type_identity<Strip>) {
    launch<expand_pairs<Strip>>(queue, shape(divide_up(args.shape.hidden, kStripRows)), pairs);
  });
  visit_strip_type(type_on_gpu(args.shape.down), [&]<typename Strip>(std::type_identity<Strip>) {
    launch<contract_pairs<Strip>>(queue, shape(divide_up(args.shape.width, pairs.down_rows)), pairs);
  });
}

}  // namespace stoker::cuda
