#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"
#include "device/cuda/kernels/activation.cuh"
#include "device/cuda/kernels/expert_pairs.h"
#include "device/cuda/kernels/packed.cuh"
#include "device/cuda/kernels/ranking.cuh"
#include "device/cuda/kernels/ring.cuh"

namespace stoker::cuda {
namespace {

// A block sums a few runs of 16 rows, and several warps share each run along the inputs.
constexpr int kWarps = 8;
constexpr int kUpSharers = kWarps / 2;  // For one run of gate, and one of up.
constexpr int kUpInFlight = 4;          // Strips of one warp.
constexpr int kDownInFlight = 3;
constexpr int kLeastDownSharers = 2;
static_assert(kPanelRows % (kWarps / kLeastDownSharers * kStripRows) == 0,
              "the padding of panels keeps the last block within the matrix");

// So many that, if possible, a warp asks for all of its weights at once.
int down_sharers(int hidden) {
  const auto wanted = static_cast<unsigned>(divide_up(hidden, kDownInFlight * kPanelDepth));
  return std::clamp(static_cast<int>(std::bit_ceil(wanted)), kLeastDownSharers, kWarps);
}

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

// A lane's sums for its upper and its lower row.
using RowSums = float2;

// In `inputs` below, column i holds the token's inputs to step i of a strip.

// Each warp sums its own strips. The token would fill only one of the eight columns, so each takes one step.
class SeparateSums {
 public:
  __device__ SeparateSums(int /*sharers*/, int /*depth*/) {}

  template <typename Strip>
  __device__ __forceinline__ void add(const Strip& strip, uint2 inputs, int /*index*/) {
    const int own_step = threadIdx.x % kWarpSize / 4;
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; step += 2) {
      Fragment fragments[2];
      strip.read(step, fragments);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const bool is_own = own_step == step + j;
        multiply_add<__nv_bfloat16>(sums_[j], fragments[j], is_own ? inputs.x : 0, is_own ? inputs.y : 0);
      }
    }
  }

  __device__ RowSums share() const {
    const auto total = [&](int i) {
      return reduce_lanes<4>(sums_[0][i] + sums_[0][i + 1] + sums_[1][i] + sums_[1][i + 1], Add{});
    };
    return {total(0), total(2)};
  }

 private:
  SumFragment sums_[2] = {};
};

// One sum is handed from warp to warp, and meets every step in order. That gives the bits of the product for
// sorted tokens. A warp unpacks its strip while it waits, so only the products are serial.
class RelayedSum {
 public:
  // By the whole block.
  __device__ RelayedSum(int sharers, int depth) : depth_(depth) {
    __shared__ Inbox inboxes[kWarps];
    const int warp = uniform_warp_index();
    own_ = inboxes + warp;
    next_ = inboxes + ((warp & -sharers) | ((warp + 1) & (sharers - 1)));
    if (threadIdx.x % kWarpSize == 0) own_->filled().init(kWarpSize);
    __syncthreads();
  }

  template <typename Strip>
  __device__ __forceinline__ void add(const Strip& strip, uint2 inputs, int index) {
    const int lane = threadIdx.x % kWarpSize;
    Fragment fragments[kStepsPerPanel];
    uint2 steps[kStepsPerPanel];
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; ++step) {
      if (step % 2 == 0) strip.read(step, fragments + step);
      const int holder = 4 * step + lane % 4;
      steps[step] = {__shfl_sync(kAllLanes, inputs.x, holder), __shfl_sync(kAllLanes, inputs.y, holder)};
    }
    warpgroup::pin(fragments);
    SumFragment sum{};
    if (index > 0) {
      own_->filled().await(received_++ % 2);
      sum[0] = own_->sums[lane].x;
      sum[2] = own_->sums[lane].y;
    }
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; ++step)
      multiply_add<__nv_bfloat16>(sum, fragments[step], steps[step].x, steps[step].y);
    if (index + 1 == depth_) {
      total_ = {sum[0], sum[2]};
      return;
    }
    next_->sums[lane] = {sum[0], sum[2]};
    next_->filled().arrive();
  }

  // Zeros, except in the warp that took the last strip.
  __device__ RowSums share() const { return total_; }

 private:
  // Not with named barriers, of which a GeForce card has too few for two such blocks.
  struct Inbox {
    RowSums sums[kWarpSize];
    uint64_t barrier;

    __device__ Barrier filled() const { return {shared_address(&barrier)}; }
  };

  Inbox* own_;
  Inbox* next_;
  int depth_;
  int received_ = 0;
  RowSums total_{};
};

// One warp's share of 16 rows times one token: every `sharers`th strip. Its first weights arrive while the
// kernel before still runs, and only then is `input` read.
template <typename Strip, typename Sums, int... Batch>
__device__ __forceinline__ void sum_strips(const Weights& weights, int strip_row, int sharers,
                                           const __nv_bfloat16* input, float* out,
                                           std::integer_sequence<int, Batch...> /*in_flight*/) {
  const int lane = threadIdx.x % kWarpSize;
  const int depth = divide_up(weights.inputs, kPanelDepth);
  Sums sums(sharers, depth);
#pragma unroll 1
  for (int first = threadIdx.x / kWarpSize & (sharers - 1); first < depth;
       first += sizeof...(Batch) * sharers) {
    const Strip strips[] = {
        {strip_of<Strip>(weights, strip_row, min(first + Batch * sharers, depth - 1)), lane}...};
    await_earlier_kernels();
    const auto pair = [&](int index, int offset) {
      const int column = (first + index * sharers) * kPanelDepth + lane / 4 * 16 + lane % 4 * 2 + offset;
      return column < weights.inputs ? *reinterpret_cast<const uint32_t*>(input + column) : 0;
    };
    const uint2 inputs[] = {{pair(Batch, 0), pair(Batch, 8)}...};
#pragma unroll
    for (int i = 0; i < sizeof...(Batch); ++i) {
      if (first + i * sharers >= depth) break;
      sums.add(strips[i], inputs[i], first + i * sharers);
    }
  }
  const RowSums share = sums.share();
  if (lane % 4 != 0) return;
  out[lane / 4] = share.x * Strip::kRestore;
  out[8 + lane / 4] = share.y * Strip::kRestore;
}

// For one of the block's rows.
__device__ __forceinline__ float add_sharers(const float (&of_warp)[kWarps][kStripRows], int sharers,
                                             int row) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i)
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

// The grid is [hidden / 16, used, tokens].
template <typename Strip, typename Sums>
__global__ __launch_bounds__(kWarps* kWarpSize, 2) void expand_rows(const __grid_constant__ ExpandArgs args) {
  __shared__ float of_warp[kWarps][kStripRows];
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
  const int row = blockIdx.x * kStripRows + threadIdx.x % kStripRows;
  const float gate_bias = bias_of(mix.biases.gate, chosen, mix.shape.hidden, row);
  const float up_bias = bias_of(mix.biases.up, chosen, mix.shape.hidden, row);
  const int warp = threadIdx.x / kWarpSize;
  const Weights weights{.data = const_cast<std::byte*>(warp < kUpSharers ? expert.gate : expert.up),
                        .inputs = mix.shape.width};
  sum_strips<Strip, Sums>(weights, blockIdx.x, kUpSharers,
                          static_cast<const __nv_bfloat16*>(mix.input.data) + blockIdx.z * mix.shape.width,
                          of_warp[warp], std::make_integer_sequence<int, kUpInFlight>{});
  if (threadIdx.x == 0 && args.down_slice_bytes > 0)
    prefetch_bytes(expert.down + blockIdx.x * args.down_slice_bytes, args.down_slice_bytes);
  __syncthreads();
  if (threadIdx.x >= kStripRows || row >= mix.shape.hidden) return;
  const float gate = rounded(add_sharers(of_warp, kUpSharers, threadIdx.x) + gate_bias);
  const float up = rounded(add_sharers(of_warp, kUpSharers, kStripRows + threadIdx.x) + up_bias);
  args.hidden[(blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden + row] =
      __float2bfloat16(gated(mix.activation, gate, up));
}

// The grid is [width / rows of a block, used, tokens].
template <typename Strip, typename Sums>
__global__ __launch_bounds__(kWarps* kWarpSize) void contract_rows(
    const __grid_constant__ ContractArgs args) {
  __shared__ float of_warp[kWarps][kStripRows];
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
    sum_strips<Strip, Sums>(weights, (blockIdx.x * kWarps + warp) >> (__ffs(args.sharers) - 1), args.sharers,
                            args.hidden + (blockIdx.z * gridDim.y + blockIdx.y) * mix.shape.hidden,
                            of_warp[warp], std::make_integer_sequence<int, kDownInFlight>{});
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

LaunchShape pair_grid(const MixExpertsArgs& args, int row_blocks) {
  return {dim3(row_blocks, args.choices.columns, args.choices.rows), kWarps * kWarpSize};
}

}  // namespace

void expand_pairs(const Queue& queue, const MixExpertsArgs& mix, void* hidden) {
  ExpandArgs args{mix, static_cast<__nv_bfloat16*>(hidden)};
  const ExpertShape& shape = mix.shape;
  const int used = mix.choices.columns;
  const int row_blocks = divide_up(shape.hidden, kStripRows);
  // What is prefetched must stay in L2 until it is used.
  constexpr int64_t kMostPrefetchedWeights = int64_t{20} << 20;
  if (int64_t{shape.hidden} * used * shape.width <= kMostPrefetchedWeights &&
      type_on_gpu(shape.gate) != DType::kBF16) {
    // Two blocks fit a multiprocessor.
    if (row_blocks * used > 2 * queue.multiprocessors) args.prefetching_blocks = queue.multiprocessors;
    args.down_slice_bytes = static_cast<int>(weight_bytes(ExpertLayout(shape).down) / row_blocks / 128 * 128);
  }
  const LaunchShape grid = pair_grid(mix, row_blocks);
  visit_strip_type(type_on_gpu(shape.gate), [&]<typename Strip>(std::type_identity<Strip>) {
    queue.is_batch_invariant ? launch<expand_rows<Strip, RelayedSum>>(queue, grid, args)
                             : launch<expand_rows<Strip, SeparateSums>>(queue, grid, args);
  });
}

void contract_pairs(const Queue& queue, const MixExpertsArgs& mix, const PartialSums& shared, void* hidden,
                    void* results) {
  ContractArgs args{mix, shared, static_cast<__nv_bfloat16*>(hidden), static_cast<__nv_bfloat16*>(results)};
  args.sharers = down_sharers(mix.shape.hidden);
  args.rows = kWarps / args.sharers * kStripRows;
  const LaunchShape grid = pair_grid(mix, divide_up(mix.shape.width, args.rows));
  visit_strip_type(type_on_gpu(mix.shape.down), [&]<typename Strip>(std::type_identity<Strip>) {
    queue.is_batch_invariant ? launch<contract_rows<Strip, RelayedSum>>(queue, grid, args)
                             : launch<contract_rows<Strip, SeparateSums>>(queue, grid, args);
  });
}

}  // namespace stoker::cuda
