#include "device/cuda/kernels/patches.h"
#include "device/cuda/kernels/run.cuh"

// Each kernel has one block for each patch.
namespace stoker::cuda {
namespace {

constexpr int kThreads = 128;

__global__ __launch_bounds__(kThreads) void extract_patch(const __grid_constant__ ExtractPatchesArgs args) {
  admit_next_kernel();
  await_earlier_kernels();
  const PatchGrid::Place place = args.grid.place_of(blockIdx.x);
  for (int column = threadIdx.x * kRun; column < args.out.columns; column += kThreads * kRun) {
    store(place_in<__nv_bfloat16>(args.out, blockIdx.x, column),
          Run::of([&](int i) { return args.value(place, column + i); }));
  }
}

__device__ Run blend(const Run& low, const Run& high, float share) {
  return Run::of([&](int i) { return low.at[i] * (1 - share) + high.at[i] * share; });
}

__global__ __launch_bounds__(kThreads) void resample_position(ResamplePositionsArgs args) {
  admit_next_kernel();
  await_earlier_kernels();
  const PatchGrid::Place place = args.grid.place_of(blockIdx.x);
  const auto down = args.around(place.row, args.grid.rows);
  const auto across = args.around(place.column, args.grid.columns);
  for (int column = threadIdx.x * kRun; column < args.out.columns; column += kThreads * kRun) {
    const auto in_row = [&](int row) {
      return blend(load(args.entry(row, across.low) + column), load(args.entry(row, across.high) + column),
                   across.share);
    };
    store(args.out.row(blockIdx.x) + column, blend(in_row(down.low), in_row(down.high), down.share));
  }
}

// A number's partner belongs to another thread, so queries and keys wait in shared memory. Each pair's cosine
// and sine lie behind them.
__global__ __launch_bounds__(kThreads) void rotate_patch(RotatePatchesArgs args) {
  const int rotated = args.out.columns / 3 * 2;
  const int pairs = args.head_dim / 2;
  auto* numbers = reinterpret_cast<float*>(shared_memory);
  auto* turns = reinterpret_cast<float2*>(numbers + rotated);
  admit_next_kernel();
  await_earlier_kernels();
  const PatchGrid::Place place = args.grid.place_of(blockIdx.x);
  for (int pair = threadIdx.x; pair < pairs; pair += kThreads)
    turns[pair] = cosine_and_sine(args.angle(place, pair));
  for (int column = threadIdx.x * kRun; column < args.out.columns; column += kThreads * kRun) {
    const Run run = load(args.qkv, blockIdx.x, column) + load(args.bias + column);
    if (column < rotated) {
      store(numbers + column, run);
    } else {
      store(place_in<__nv_bfloat16>(args.out, blockIdx.x, column), run);
    }
  }
  __syncthreads();
  for (int column = threadIdx.x * kRun; column < rotated; column += kThreads * kRun) {
    const int first_dim = column % args.head_dim;
    const Run own = load(numbers + column);
    store(place_in<__nv_bfloat16>(args.out, blockIdx.x, column), Run::of([&](int i) {
            const bool is_second = first_dim + i >= pairs;
            const float2 turn = turns[first_dim + i - (is_second ? pairs : 0)];
            const float partner = numbers[column + i + (is_second ? -pairs : pairs)];
            return own.at[i] * turn.x + partner * (is_second ? turn.y : -turn.y);
          }));
  }
}

}  // namespace

void extract_patches(const Queue& queue, const ExtractPatchesArgs& args) {
  launch<extract_patch>(queue, {dim3(args.out.rows), kThreads}, args);
}

void resample_positions(const Queue& queue, const ResamplePositionsArgs& args) {
  launch<resample_position>(queue, {dim3(args.out.rows), kThreads}, args);
}

void rotate_patches(const Queue& queue, const RotatePatchesArgs& args) {
  const int floats = args.out.columns / 3 * 2 + args.head_dim;
  launch<rotate_patch>(queue, {dim3(args.out.rows), kThreads, floats * int{sizeof(float)}}, args);
}

}  // namespace stoker::cuda
