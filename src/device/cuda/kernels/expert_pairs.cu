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
constexpr int kDownSharers = 2;
constexpr int kDownRows = kPairWarps / kDownSharers * kStripRows;

struct PairArgs {
  MixExpertsArgs mix;
  __nv_bfloat16* hidden;
  __nv_bfloat16* results;
};

// One warp's share of 16 rows times one token: every `Sharers`th strip. Its first weights arrive while the
// kernel before still runs, and only then is `input` read.
template <typename Strip, int Sharers, int... Batch>
__device__ void sum_strips(const Weights& weights, int strip_row, const __nv_bfloat16* input, float* out,
                           std::integer_sequence<int, Batch...> /*in_flight*/) {
  const int lane = threadIdx.x % kWarpSize;
  const int depth = divide_up(weights.inputs, kPanelDepth);
  // The token would fill only one of the eight columns. So each column holds the inputs of one step.
  const int own_step = lane / 4;
  SumFragment sums[2] = {};
#pragma unroll 1
  for (int first = threadIdx.x / kWarpSize % Sharers; first < depth; first += sizeof...(Batch) * Sharers) {
    const Strip strips[] = {
        {strip_of<Strip>(weights, strip_row, min(first + Batch * Sharers, depth - 1)), lane}...};
    await_earlier_kernels();
    const auto pair = [&](int index, int offset) {
      const int column = (first + index * Sharers) * kPanelDepth + 16 * own_step + lane % 4 * 2 + offset;
      return column < weights.inputs ? *reinterpret_cast<const uint32_t*>(input + column) : 0;
    };
    const uint2 inputs[] = {{pair(Batch, 0), pair(Batch, 8)}...};
#pragma unroll
    for (int i = 0; i < sizeof...(Batch); ++i) {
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

template <int Sharers>
__device__ float add_sharers(const float (*of_warp)[kStripRows], int run, int row) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Sharers; ++i) sum += of_warp[run * Sharers + i][row];
  return sum;
}

// Zero without biases, or past their end. Asked for before the sums, so that it arrives meanwhile.
__device__ float bias_of(const float* biases, int expert, int rows, int row) {
  return biases != nullptr && row < rows ? biases[expert * rows + row] : 0;
}

// The grid is [hidden / 16, used, tokens].
template <typename Strip>
__global__ __launch_bounds__(kPairWarps* kWarpSize) void expand_pairs(const __grid_constant__ PairArgs args) {
  __shared__ float of_warp[kPairWarps][kStripRows];
  const MixExpertsArgs& mix = args.mix;
  for (int i = threadIdx.x; i < mix.expert_count; i += blockDim.x) prefetch(mix.experts + i);
  prepare_table_now<Strip>();
  await_earlier_kernels();
  admit_next_kernel();  // Only now, so that the next kernel may read the choices at once.
  const int chosen = mix.choices.row(blockIdx.z)[blockIdx.y].expert;
  const ExpertWeights expert = mix.experts[chosen];
  if (expert.gate == nullptr) return;
  const int row = blockIdx.x * kStripRows + threadIdx.x % kStripRows;
  const float gate_bias = bias_of(mix.biases.gate, chosen, mix.shape.hidden, row);
  const float up_bias = bias_of(mix.biases.up, chosen, mix.shape.hidden, row);
  const int warp = threadIdx.x / kWarpSize;
  const Weights weights{.data = const_cast<std::byte*>(warp < kUpSharers ? expert.gate : expert.up),
                        .inputs = mix.shape.width};
  sum_strips<Strip, kUpSharers>(
      weights, blockIdx.x, static_cast<const __nv_bfloat16*>(mix.input.data) + blockIdx.z * mix.shape.width,
      of_warp[warp], std::make_integer_sequence<int, 4>{});
  __syncthreads();
  if (threadIdx.x >= kStripRows || row >= mix.shape.hidden) return;
  const float gate = add_sharers<kUpSharers>(of_warp, 0, threadIdx.x) + gate_bias;
  const float up = add_sharers<kUpSharers>(of_warp, 1, threadIdx.x) + up_bias;
  args.hidden[(blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden + row] =
      __float2bfloat16(gated(mix.activation, gate, up));
}

// The grid is [width / kDownRows, used, tokens].
template <typename Strip>
__global__ __launch_bounds__(kPairWarps* kWarpSize) void contract_pairs(
    const __grid_constant__ PairArgs args) {
  static_assert(kPanelRows % kDownRows == 0, "the padding of panels keeps the last block within the matrix");
  __shared__ float of_warp[kPairWarps][kStripRows];
  admit_next_kernel();
  prepare_table_now<Strip>();
  const MixExpertsArgs& mix = args.mix;
  const ExpertChoice choice = mix.choices.row(blockIdx.z)[blockIdx.y];
  const Weights weights{.data = const_cast<std::byte*>(mix.experts[choice.expert].down),
                        .inputs = mix.shape.hidden};
  const int warp = threadIdx.x / kWarpSize;
  const int row = blockIdx.x * kDownRows + threadIdx.x % kDownRows;
  const float bias = bias_of(mix.biases.down, choice.expert, mix.shape.width, row);
  if (weights.data != nullptr) {
    sum_strips<Strip, kDownSharers>(weights, (blockIdx.x * kPairWarps + warp) / kDownSharers,
                                    args.hidden + (blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden,
                                    of_warp[warp], std::make_integer_sequence<int, 3>{});
  }
  await_earlier_kernels();
  __syncthreads();
  if (threadIdx.x >= kDownRows || row >= mix.shape.width) return;
  const float sum = add_sharers<kDownSharers>(of_warp, threadIdx.x / kStripRows, threadIdx.x % kStripRows);
  args.results[(blockIdx.y * gridDim.z + blockIdx.z) * mix.shape.width + row] =
      __float2bfloat16(weights.data != nullptr ? (sum + bias) * choice.weight : 0);
}

}  // namespace

void mix_pairs(const Queue& queue, const MixExpertsArgs& args, void* hidden, void* results) {
  const PairArgs pairs{args, static_cast<__nv_bfloat16*>(hidden), static_cast<__nv_bfloat16*>(results)};
  const auto shape = [&](int blocks) {
    return LaunchShape{dim3(blocks, args.choices.columns, args.choices.rows), kPairWarps * kWarpSize};
  };
  visit_strip_type(type_on_gpu(args.shape.gate), [&]<typename Strip>(std::type_identity<Strip>) {
    launch<expand_pairs<Strip>>(queue, shape(divide_up(args.shape.hidden, kStripRows)), pairs);
  });
  visit_strip_type(type_on_gpu(args.shape.down), [&]<typename Strip>(std::type_identity<Strip>) {
    launch<contract_pairs<Strip>>(queue, shape(divide_up(args.shape.width, kDownRows)), pairs);
  });
}

}  // namespace stoker::cuda
