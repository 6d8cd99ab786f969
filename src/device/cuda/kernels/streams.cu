#include "device/cuda/kernels/ranking.cuh"
#include "device/cuda/kernels/run.cuh"
#include "device/cuda/kernels/streams.h"

namespace stoker::cuda {
namespace {

constexpr int kThreads = 64;
constexpr int kRankThreads = 384;

__device__ Run injected(const InjectArgs& args, int stream, int row, const Run& residual, const Run& addend) {
  const float weight = args.injection.row(row)[stream];
  return Run::of([&](int i) { return residual.at[i] + weight * addend.at[i]; });
}

// The grid is [rows, runs of columns].
__global__ __launch_bounds__(kThreads) void inject_rows(const __grid_constant__ InjectArgs args) {
  admit_next_kernel();
  await_earlier_kernels();
  const int row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kRun;
  if (column >= args.residual.width) return;
  Run runs[kMostStreams];
#pragma unroll
  for (int s = 0; s < kMostStreams; ++s)
    runs[s] = s < args.residual.count ? load(args.residual.row(s, row) + column) : Run{};
  const Run addend = load(args.addend, row, column);
#pragma unroll
  for (int s = 0; s < kMostStreams; ++s)
    runs[s] = s < args.residual.count ? injected(args, s, row, runs[s], addend) : Run{};
#pragma unroll
  for (int s = 0; s < kMostStreams; ++s) {
    if (s < args.residual.count) store(args.residual.row(s, row) + column, runs[s]);
  }
}

// One block per row, in which each thread has the same run of every stream.
__global__ __launch_bounds__(kMaxStreamWidth /
                             kRun) void normalize_stream_rows(const __grid_constant__ MixStreamsArgs args) {
  admit_next_kernel();
  const ResidualStreams& residual = args.pending.residual;
  const int column = threadIdx.x * kRun;
  const int streams = column < residual.width ? residual.count : 0;
  for (int s = 0; s < streams; ++s) prefetch(args.norm + s * residual.width + column);
  const int row = args.picked_rows != nullptr ? args.picked_rows[blockIdx.x] : blockIdx.x;
  await_earlier_kernels();
  const bool adds = args.pending.addend.data != nullptr && streams > 0;
  const Run addend = adds ? load(args.pending.addend, row, column) : Run{};
  Run runs[kMostStreams];
#pragma unroll
  for (int s = 0; s < kMostStreams; ++s) {
    runs[s] = s < streams ? load(residual.row(s, row) + column) : Run{};
    if (adds && s < streams) runs[s] = injected(args.pending, s, row, runs[s], addend);
  }
#pragma unroll
  for (int s = 0; s < kMostStreams; ++s) {
    const float scale = rsqrtf(reduce_block(runs[s].squares(), Add{}) / residual.width + args.epsilon);
    if (s >= streams) continue;
    if (adds) store(residual.row(s, row) + column, runs[s]);
    const Run weight = load(args.norm + s * residual.width + column);
    store(place_in<__nv_bfloat16>(args.normalized, blockIdx.x, s * residual.width + column),
          Run::of([&](int i) { return runs[s].at[i] * scale * weight.at[i]; }));
  }
}

// One block per row.
__global__ __launch_bounds__(kRankThreads) void activate_rows(const __grid_constant__ MixStreamsArgs args,
                                                              PartialSums down) {
  admit_next_kernel();
  await_earlier_kernels();
  const int rank = args.low_rank.columns;
  const int streams = args.pending.residual.count;
  for (int column = threadIdx.x; column < min(down.columns, rank + streams); column += kRankThreads) {
    const float x = sum_at(down, blockIdx.x, column) / streams;
    if (column < rank) {
      *place_in<__nv_bfloat16>(args.low_rank, blockIdx.x, column) = __float2bfloat16(x * sigmoid(x));
    } else {
      args.pending.injection.row(blockIdx.x)[column - rank] = 2 * sigmoid(x);
    }
  }
}

// The grid is [rows, runs of columns]. Neighbouring lanes have the same run, each of its own stream.
__global__ __launch_bounds__(kThreads* kMostStreams) void blend_rows(
    const __grid_constant__ MixStreamsArgs args, PartialSums up) {
  admit_next_kernel();
  await_earlier_kernels();
  const int streams = args.pending.residual.count;
  const int stream = threadIdx.x % kMostStreams;
  const int column = (blockIdx.y * kThreads + threadIdx.x / kMostStreams) * kRun;
  Run share{};
  if (column < args.out.columns && stream < streams) {
    const int at = stream * args.out.columns + column;
    const Run normalized = load(place_in<__nv_bfloat16>(args.normalized, blockIdx.x, at));
    const Run gate = load(up, blockIdx.x, at);
    share = Run::of([&](int i) { return normalized.at[i] * sigmoid(gate.at[i]); });
  }
  const float inverse = 1.0F / streams;
  const Run mean = Run::of([&](int i) { return reduce_lanes<kMostStreams>(share.at[i], Add{}) * inverse; });
  if (column < args.out.columns && stream == 0)
    store(place_in<__nv_bfloat16>(args.out, blockIdx.x, column), mean);
}

LaunchShape over_runs(int rows, int width) {
  return {dim3(rows, divide_up(width, kThreads * kRun)), kThreads};
}

}  // namespace

void inject(const Queue& queue, const InjectArgs& args) {
  launch<inject_rows>(queue, over_runs(args.residual.rows, args.residual.width), args);
}

void normalize_streams(const Queue& queue, const MixStreamsArgs& args) {
  launch<normalize_stream_rows>(queue, {dim3(args.out.rows), round_up(args.out.columns / kRun, kWarpSize)},
                                args);
}

void activate_low_rank(const Queue& queue, const MixStreamsArgs& args, const PartialSums& down) {
  launch<activate_rows>(queue, {dim3(down.rows), kRankThreads}, args, down);
}

void blend_streams(const Queue& queue, const MixStreamsArgs& args, const PartialSums& up) {
  launch<blend_rows>(queue, {over_runs(args.out.rows, args.out.columns).grid, kThreads * kMostStreams}, args,
                     up);
}

}  // namespace stoker::cuda
