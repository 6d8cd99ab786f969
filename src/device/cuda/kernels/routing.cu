#include <algorithm>

#include "base/arithmetic.h"
#include "device/cuda/kernels/ranking.cuh"
#include "device/cuda/kernels/routing.h"
#include "device/cuda/kernels/run.cuh"

namespace stoker::cuda {
namespace {

constexpr int kCopyThreads = 128;

__device__ Ranked best_of_lanes(Ranked own) {
  const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(own >> 32));
  return Ranked{high} << 32 |
         __reduce_max_sync(kAllLanes, own >> 32 == high ? static_cast<uint32_t>(own) : 0);
}

// One block per token. Each thread adds up one expert's score, and each warp lists its own best in order.
// The first warp then merges the lists, with a lane for each.
__global__ void choose_experts(RouteArgs args) {
  __shared__ Ranked ranks[kMaxExperts];
  __shared__ Ranked of_warps[kMaxExperts / kWarpSize][kWarpSize + 1];  // Padded against bank conflicts.
  __shared__ Ranked chosen[kMaxExperts];
  admit_next_kernel();
  const int count = args.scores.columns;
  const int used = args.choices.columns;
  const int lane = threadIdx.x;
  const float bias = args.bias != nullptr && lane < count ? args.bias[lane] : 0;
  if (args.scales != nullptr && lane < count) prefetch(args.scales + lane);
  await_earlier_kernels();
  const Ranked own = lane < count ? ranked(sum_at(args.scores, blockIdx.x, lane) + bias, lane) : 0;
  ranks[lane] = own;
  Ranked* list = of_warps[lane / kWarpSize];
  Ranked last = ~Ranked{0};
  for (int place = 0; place < min(used, kWarpSize); ++place) {
    last = best_of_lanes(own < last ? own : 0);
    if (lane % kWarpSize == 0) list[place] = last;
  }
  __syncthreads();
  if (lane >= kWarpSize) return;
  for (int place = 0, taken = 0; place < used; ++place) {
    const Ranked head = lane < blockDim.x / kWarpSize && taken < kWarpSize ? of_warps[lane][taken] : 0;
    if (head != best_of_lanes(head)) continue;
    chosen[place] = head;
    ++taken;
  }
  __syncwarp();
  const auto mass_of = [best = score_of(chosen[0])](Ranked rank) { return __expf(score_of(rank) - best); };
  const Ranked* counted = args.normalizes ? chosen : ranks;
  float total = 0;
  for (int i = lane; i < (args.normalizes ? used : count); i += kWarpSize) total += mass_of(counted[i]);
  total = reduce_lanes(total, Add{});
  for (int place = lane; place < used; place += kWarpSize) {
    const int expert = id_of(chosen[place]);
    const float scale = args.scales != nullptr ? args.scales[expert] : 1;
    args.choices.row(blockIdx.x)[place] = {expert, mass_of(chosen[place]) / total * scale};
  }
}

// Each block has at least a thread per expert, and places one slice of the pairs. It counts all of them,
// which is quicker than a kernel to share the counts. The order within an expert varies, but no result
// depends on it.
__global__ __launch_bounds__(kMaxExperts) void sort_pairs(MixExpertsArgs args, Grouping grouping) {
  __shared__ int next_row[kMaxExperts];
  admit_next_kernel();
  const int expert = threadIdx.x;
  const ExpertWeights weights = expert < args.expert_count ? args.experts[expert] : ExpertWeights{};
  const int pairs = args.choices.rows * args.choices.columns;
  const int first_pair = pairs * blockIdx.x / gridDim.x;
  const int end_pair = pairs * (blockIdx.x + 1) / gridDim.x;
  const auto count = [&](int first, int end) {
    constexpr int kInFlight = 16;
    __syncthreads();
    for (first += threadIdx.x; first < end; first += kInFlight * blockDim.x) {
      int chosen[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int pair = first + i * blockDim.x;
        chosen[i] = pair < end ? args.choices.data[pair].expert : -1;
      }
#pragma unroll
      for (const int one : chosen) {
        if (one >= 0) atomicAdd(next_row + one, 1);
      }
    }
    __syncthreads();
    return next_row[expert];
  };
  next_row[expert] = 0;
  await_earlier_kernels();
  const int rows_before_slice = first_pair > 0 ? count(0, first_pair) : 0;
  const int all_rows = count(first_pair, pairs);

  const int rows = weights.gate != nullptr ? all_rows : 0;
  const int first_row = scan_block(rows).x;
  if (blockIdx.x == 0) {
    auto [tile, used_tiles] = scan_block(divide_up(rows, grouping.tile_rows));
    for (int row = 0; row < rows; row += grouping.tile_rows)
      grouping.tiles[tile++] = {weights, first_row + row, min(grouping.tile_rows, rows - row), expert};
    for (int i = used_tiles + threadIdx.x; i < grouping.tile_count; i += blockDim.x) grouping.tiles[i] = {};
  }
  next_row[expert] = weights.gate != nullptr ? first_row + rows_before_slice : INT_MIN;
  __syncthreads();

  for (int pair = first_pair + threadIdx.x; pair < end_pair; pair += blockDim.x) {
    const ExpertChoice choice = args.choices.data[pair];
    const int row = grouping.sorted_rows[pair] = atomicAdd(next_row + choice.expert, 1);
    const int used = args.choices.columns;
    if (row >= 0) grouping.destinations[row] = {pair % used * args.choices.rows + pair / used, choice.weight};
  }
}

// The grid is [tokens, parts of the results].
__global__ void copy_pairs(MixExpertsArgs args, PartialSums shared, const int32_t* sorted_rows, uint4* sorted,
                           uint4* results) {
  admit_next_kernel();
  await_earlier_kernels();
  const size_t chunks = args.input.columns / kRun;
  const int used = args.choices.columns;
  uint4* result = results + (blockIdx.y * gridDim.x + blockIdx.x) * chunks;
  if (blockIdx.y == used) {
    for (int i = threadIdx.x; i < chunks; i += kCopyThreads)
      store(reinterpret_cast<__nv_bfloat16*>(result + i), load(shared, blockIdx.x, i * kRun));
    return;
  }
  const int row = sorted_rows[blockIdx.x * used + blockIdx.y];
  uint4* to = row >= 0 ? sorted + row * chunks : result;
  const uint4* from = static_cast<const uint4*>(args.input.data) + blockIdx.x * chunks;
#pragma unroll 2
  for (int i = threadIdx.x; i < chunks; i += kCopyThreads) {
    const uint4 chunk = __ldcg(from + i);
    to[i] = row >= 0 ? chunk : uint4{};
  }
}

}  // namespace

void route(const Queue& queue, const RouteArgs& args) {
  launch<choose_experts>(queue, {dim3(args.scores.rows), round_up(args.scores.columns, kWarpSize)}, args);
}

void group(const Queue& queue, const MixExpertsArgs& args, const PartialSums& shared,
           const Grouping& grouping, void* sorted, void* results) {
  const int pairs = args.choices.rows * args.choices.columns;
  const int threads = round_up(std::clamp(pairs, args.expert_count, kMaxExperts), kWarpSize);
  const int slices = std::min(divide_up(pairs, threads), queue.multiprocessors / 2);
  launch<sort_pairs>(queue, {dim3(slices), threads}, args, grouping);
  const int parts = args.choices.columns + (shared.data != nullptr ? 1 : 0);
  launch<copy_pairs>(queue, {dim3(args.choices.rows, parts), kCopyThreads}, args, shared,
                     static_cast<const int32_t*>(grouping.sorted_rows), static_cast<uint4*>(sorted),
                     static_cast<uint4*>(results));
}

}  // namespace stoker::cuda
