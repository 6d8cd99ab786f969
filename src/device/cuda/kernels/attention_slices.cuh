#pragma once

#include "base/arithmetic.h"
#include "device/cuda/kernels/mma.cuh"
#include "device/cuda/kernels/table.h"

// A warp has registers for the queries and outputs of 256 dimensions. A wider head is cut into two slices,
// and each half of a block's warps takes one. Two warps then have the same queries: each scores the keys in
// its own slice, they add up their scores, and each gathers its own slice of the values.
namespace stoker::cuda {

constexpr int kMostSliceDims = 256;

constexpr int slices_of(int head_dim) { return head_dim > kMostSliceDims ? 2 : 1; }

template <int HeadDim, int Keys, int Warps>
struct HeadSlices {
  static constexpr int kCount = slices_of(HeadDim);
  static constexpr int kDim = HeadDim / kCount;
  static constexpr int kWarpsEach = Warps / kCount;
  // Two rounds of every warp's scores, so that a warp may write the next while its partner reads the last.
  static constexpr int kExchangeBytes = kCount > 1 ? 2 * Warps*(Keys / 8) * kWarpSize * sizeof(float4) : 0;

  __device__ static int own() { return kCount > 1 ? uniform_warp_index() / kWarpsEach : 0; }
  __device__ static int first_dim() { return own() * kDim; }
  __device__ static int warp_in_slice() { return threadIdx.x / kWarpSize % kWarpsEach; }

  // The part of a tile that holds a slice, which takes `Columns` of it.
  template <int Columns = kDim>
  __device__ static Tile<Keys> cut(Tile<Keys> tile, int slice) {
    return {tile.address + slice * (Columns / kSlabColumns) * Tile<Keys>::kSlabBytes};
  }

  // Both warps get the same bits, since a sum of two does not depend on their order.
  __device__ static void add_scores(SumFragment (&scores)[Keys / 8], int round, std::byte* exchange) {
    if constexpr (kCount > 1) {
      constexpr int kFirstBarrier = 3;  // The lower ones belong to the block and its warpgroups.
      const int warp = threadIdx.x / kWarpSize;
      const int lane = threadIdx.x % kWarpSize;
      auto& of_warp = reinterpret_cast<float4(*)[Warps][Keys / 8][kWarpSize]>(exchange)[round % 2];
#pragma unroll
      for (int i = 0; i < Keys / 8; ++i)
        of_warp[warp][i][lane] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
      if constexpr (kWarpsEach == 1) {
        __syncthreads();
      } else {
        asm volatile("bar.sync %0, %1;" ::"r"(kFirstBarrier + warp_in_slice()), "n"(2 * kWarpSize)
                     : "memory");
      }
#pragma unroll
      for (int i = 0; i < Keys / 8; ++i) {
        const float4 other = of_warp[warp ^ kWarpsEach][i][lane];
        scores[i][0] += other.x;
        scores[i][1] += other.y;
        scores[i][2] += other.z;
        scores[i][3] += other.w;
      }
    }
  }
};

// Where the slices exchange their scores: after all that `Pages` has in shared memory.
template <typename Pages>
constexpr int kExchangeOffset = round_up(Pages::kSharedBytes, kChunkBytes);

}  // namespace stoker::cuda
