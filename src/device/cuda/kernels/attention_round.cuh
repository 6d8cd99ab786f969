#pragma once

#include "device/cuda/kernels/mma.cuh"
#include "device/cuda/kernels/reduce.cuh"
#include "device/cuda/kernels/table.h"

namespace stoker::cuda {

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One warp's 16 queries and their running softmax, advanced by one tile of keys and values per round. A lane
// has two of the queries, which are index 0 and 1 below. With Asynchronous, four warps work together.
template <int Dim, int Keys, bool Asynchronous>
struct RunningAttention {
  using Scores = SumFragment[Keys / 8];
  using Probabilities = Fragment[Keys / 16];

  Fragment query[Dim / 16];
  int first_key[2];  // What each query sees.
  int last_key[2];
  SumFragment out[Dim / 8] = {};
  float peak[2] = {-1e30F, -1e30F};  // Finite, so that a round with no visible key gives zeros.
  float total[2] = {};               // This lane's share of the softmax's denominator.

  // The tiles are in use until finish_round().
  __device__ void advance(Tile<Keys> keys, Tile<Keys> values, int position, bool needs_mask) {
    Scores scores;
    score(scores, keys);
    if (needs_mask) mask(scores, position);
    float decay[2];
    Probabilities probabilities;
    soften(scores, probabilities, decay);
    rescale(decay);
    gather(probabilities, values);
  }

  __device__ void finish_round() {
    if constexpr (Asynchronous) {
      warpgroup::await<0>();
      warpgroup::pin(out);
    }
  }

 private:
  __device__ void score(Scores& scores, Tile<Keys> keys) {
    if constexpr (Asynchronous) {
      warpgroup::begin();
#pragma unroll
      for (int step = 0; step < Dim / 16; ++step) {
        warpgroup::multiply_add<__half, Keys>(scores, query[step], keys.operand(0, 2 * step), step > 0);
      }
      warpgroup::commit();
      warpgroup::await<0>();
      warpgroup::pin(scores);
    } else {
      const int lane = threadIdx.x % kWarpSize;
#pragma unroll
      for (auto& sum : scores) sum[0] = sum[1] = sum[2] = sum[3] = 0;
#pragma unroll
      for (int step = 0; step < Dim / 16; step += 2) {
#pragma unroll
        for (int i = 0; i < Keys / 8; ++i) {
          const uint4 key = load_matrices(keys.chunk(8 * i + lane % 8, 2 * step + lane / 8));
          multiply_add<__half>(scores[i], query[step], key.x, key.y);
          multiply_add<__half>(scores[i], query[step + 1], key.z, key.w);
        }
      }
    }
  }

  __device__ void mask(Scores& scores, int position) const {
#pragma unroll
    for (int i = 0; i < Keys / 8; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = position + 8 * i + threadIdx.x % 4 * 2 + j % 2;
        if (key < first_key[j / 2] || key > last_key[j / 2]) scores[i][j] = -INFINITY;
      }
    }
  }

  __device__ void soften(const Scores& scores, Probabilities& probabilities, float (&decay)[2]) {
    uint32_t pairs[Keys / 8][2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float highest = peak[row];
#pragma unroll
      for (const auto& sum : scores) highest = fmaxf(highest, fmaxf(sum[2 * row], sum[2 * row + 1]));
      highest = reduce_lanes<4>(highest, Max{});
      decay[row] = fast_exp2(peak[row] - highest);
      peak[row] = highest;
      total[row] *= decay[row];
#pragma unroll
      for (int i = 0; i < Keys / 8; ++i) {
        const float first = fast_exp2(scores[i][2 * row] - highest);
        const float second = fast_exp2(scores[i][2 * row + 1] - highest);
        total[row] += first + second;
        pairs[i][row] = bits_of(__floats2half2_rn(first, second));
      }
    }
#pragma unroll
    for (int i = 0; i < Keys / 16; ++i) {
      probabilities[i] = {pairs[2 * i][0], pairs[2 * i][1], pairs[2 * i + 1][0], pairs[2 * i + 1][1]};
    }
    if constexpr (Asynchronous) warpgroup::pin(probabilities);
  }

  __device__ void rescale(const float (&decay)[2]) {
    // After the first rounds a new peak is rare.
    if (__all_sync(kAllLanes, decay[0] == 1 && decay[1] == 1)) return;
#pragma unroll
    for (auto& sum : out) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[j] *= decay[j / 2];
    }
  }

  __device__ void gather(const Probabilities& probabilities, Tile<Keys> values) {
    if constexpr (Asynchronous) {
      warpgroup::pin(out);
      warpgroup::begin();
    }
#pragma unroll
    for (int step = 0; step < Keys / 16; ++step) {
      const int key = 16 * step;
      if constexpr (Asynchronous) {
#pragma unroll
        for (int i = 0; i < Dim / 8; i += kSlabColumns / 8) {
          warpgroup::multiply_add<__half, kSlabColumns, true>(out + i, probabilities[step],
                                                              values.operand(key, i));
        }
      } else {
        const int lane = threadIdx.x % kWarpSize;
#pragma unroll
        for (int i = 0; i < Dim / 8; i += 2) {
          const uint4 value = load_matrices_transposed(values.chunk(key + lane % 16, i + lane / 16));
          multiply_add<__half>(out[i], probabilities[step], value.x, value.y);
          multiply_add<__half>(out[i + 1], probabilities[step], value.z, value.w);
        }
      }
    }
    if constexpr (Asynchronous) warpgroup::commit();
  }
};

}  // namespace stoker::cuda
