#pragma once

#include <climits>

#include "device/cuda/kernels/attention_slices.cuh"
#include "device/cuda/kernels/mma.cuh"
#include "device/cuda/kernels/reduce.cuh"

namespace stoker::cuda {

constexpr float kNoPeak = -1e30F;  // Finite, so that a round with no visible key gives zeros.

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One warp's 16 queries and their running softmax, advanced by one tile of keys and values per round. A lane
// has two of the queries, which are index 0 and 1 below. `Rows` is one of the forms in attention_tiles.cuh.
template <typename Rows>
struct RunningAttention {
  static constexpr int kKeys = Rows::kKeys;
  using Scores = SumFragment[kKeys / 8];
  using Probabilities = Fragment[kKeys / 16];

  Fragment query[Rows::kDim / 16];
  int last_key[2];  // That each query sees.
  SumFragment out[Rows::kDim / 8] = {};
  float peak[2] = {kNoPeak, kNoPeak};
  float total[2] = {};  // This lane's share of the softmax's denominator.

  __device__ void restart() {
#pragma unroll
    for (auto& sum : out) sum[0] = sum[1] = sum[2] = sum[3] = 0;
    peak[0] = peak[1] = kNoPeak;
    total[0] = total[1] = 0;
  }

  // A score with no value. It must come before the first round.
  __device__ void add_sink(int row, float score) {
    peak[row] = score;
    total[row] = threadIdx.x % 4 == 0 ? 1 : 0;
  }

  template <typename Pages>
  __device__ void advance(Pages& pages, int round, bool needs_mask, int window) {
    Scores scores;
    pages.keys(round).score(scores, query);
    Pages::Slices::add_scores(scores, round, shared_memory + kExchangeOffset<Pages>);
    if (needs_mask) mask(scores, round * kKeys, window);
    float decay[2];
    Probabilities probabilities;
    soften(scores, probabilities, decay);
    rescale(decay);
    pages.values(round).gather(out, probabilities);
    pages.look_ahead(round);
    if constexpr (Rows::kAsynchronous) {
      warpgroup::await<0>();
      warpgroup::pin(out);
    }
    pages.release();
  }

 private:
  __device__ void mask(Scores& scores, int position, int window) const {
    const unsigned visible = window > 0 ? window : INT_MAX;
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = position + 8 * i + threadIdx.x % 4 * 2 + j % 2;
        if (static_cast<unsigned>(last_key[j / 2] - key) >= visible) scores[i][j] = -INFINITY;
      }
    }
  }

  __device__ void soften(const Scores& scores, Probabilities& probabilities, float (&decay)[2]) {
    uint32_t pairs[kKeys / 8][2];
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
      for (int i = 0; i < kKeys / 8; ++i) {
        const float first = fast_exp2(scores[i][2 * row] - highest);
        const float second = fast_exp2(scores[i][2 * row + 1] - highest);
        total[row] += first + second;
        pairs[i][row] = round_pair<typename Rows::Number>(first, second);
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      probabilities[i] = {pairs[2 * i][0], pairs[2 * i][1], pairs[2 * i + 1][0], pairs[2 * i + 1][1]};
    }
    if constexpr (Rows::kAsynchronous) warpgroup::pin(probabilities);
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
};

}  // namespace stoker::cuda
