#pragma once

#include "device/cuda/kernels/launch.cuh"

// Reductions in a fixed order. Every thread that takes part gets the result.
namespace stoker::cuda {

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over each run of `Lanes` neighbouring lanes.
template <int Lanes = kWarpSize, typename T, typename Operation>
__device__ T reduce_lanes(T value, Operation operation) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Zero must be neutral for the operation.
template <typename T, typename Operation>
__device__ T reduce_block(T value, Operation operation) {
  __shared__ T of_warp[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = reduce_lanes(value, operation);
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarpSize ? of_warp[lane] : T{};
  __syncthreads();
  return reduce_lanes(value, operation);
}

// The sum over this lane and those below it.
template <typename T>
__device__ T scan_lanes(T value) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += below;
  }
  return value;
}

// The sum over the threads before this one, and over all.
__device__ inline int2 scan_block(int value) {
  __shared__ int of_warp[kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int through_lane = scan_lanes(value);
  __syncthreads();
  if (lane == kWarpSize - 1) of_warp[warp] = through_lane;
  __syncthreads();
  const int through_warp = scan_lanes(lane < blockDim.x / kWarpSize ? of_warp[lane] : 0);
  return {__shfl_sync(kAllLanes, through_warp, warp) - of_warp[warp] + through_lane - value,
          __shfl_sync(kAllLanes, through_warp, kWarpSize - 1)};
}

}  // namespace stoker::cuda
