#pragma once

#include "device/cuda/kernels/recurrence_head.cuh"

namespace stoker::cuda {

// Every kernel that passes tokens over a state one by one gives the same bits. So the arithmetic is all
// here, with each fused multiply-add spelled out.

using Convolved = float[kConvolvedRoles][kMaxRecurrentDim];

// The numbers of a token that all rows of a head's matrix share.
struct alignas(16) TokenFactors {
  float key_scale;
  float query_scale;
  float beta;
  float decay;

  // By a whole warp.
  __device__ static TokenFactors of(const Convolved& convolved, int key_dim, float beta, float decay) {
    static_assert(kMaxRecurrentDim == 4 * kWarpSize);
    const auto squares = [&](Role role) {
      const float4 own = reinterpret_cast<const float4*>(convolved[role])[threadIdx.x % kWarpSize];
      const float sum = fmaf(own.w, own.w, fmaf(own.z, own.z, fmaf(own.y, own.y, own.x * own.x)));
      return reduce_lanes(sum, Add{}) + kUnitLengthEpsilon;
    };
    return {rsqrtf(squares(kKey)), rsqrtf(key_dim * squares(kQuery)), beta, decay};
  }
};

// A thread's part of one head's matrix, in registers. Four lanes hold a row, in runs of four numbers. They
// lie `Spacing` lanes apart. Neighbours read a state from memory best; but where neighbours want the same
// part of a key, shared memory serves them twice as fast.
template <int Spacing>
class SpacedStateRow {
 public:
  static constexpr int kLanes = 4;
  static constexpr int kThreads = kMaxRecurrentDim * kLanes;

  // The row of the matrix.
  __device__ int value() const {
    return first_value_ + threadIdx.x / (Spacing * kLanes) * Spacing + threadIdx.x % Spacing;
  }
  __device__ static bool leads() { return part() == 0; }

  __device__ SpacedStateRow(const RecurrentHead& head, StateId from, int first_value = 0)
      : head_(head), first_value_(first_value) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      runs_[run] = from != kNoState && has_run(run) ? __ldcs(place(from, run)) : float4{};
  }

  __device__ void save(StateId to) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (has_run(run)) __stcs(place(to, run), runs_[run]);
    }
  }

  // Takes one token in, and returns this row's answer to its query, before the norm.
  __device__ float advance(const Convolved& convolved, const TokenFactors& token) {
    const auto run_of = [&](Role role, int run) {
      return reinterpret_cast<const float4*>(convolved[role])[run_index(run)];
    };
    float4 recalled{};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) recalled = multiply_add(runs_[run], run_of(kKey, run), recalled);
    const float surprise = fmaf(-token.decay * token.key_scale, total(recalled), convolved[kValue][value()]);
    const float change = token.key_scale * token.beta * surprise;

    // Makes the compiler read the key again, where a block of a whole head lacks the registers to keep it.
    if constexpr (Spacing == 1) __syncwarp();
    float4 answer{};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float4 own = runs_[run];
      const float decay = token.decay;
      runs_[run] = multiply_add({change, change, change, change}, run_of(kKey, run),
                                {decay * own.x, decay * own.y, decay * own.z, decay * own.w});
      answer = multiply_add(runs_[run], run_of(kQuery, run), answer);
    }
    return total(answer) * token.query_scale;
  }

 private:
  static constexpr int kRuns = kMaxRecurrentDim / (4 * kLanes);

  __device__ static float4 multiply_add(float4 a, float4 b, float4 c) {
    return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
  }

  __device__ static float total(float4 own) {
    float sum = (own.x + own.y) + (own.z + own.w);
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance * Spacing);
    return sum;
  }

  __device__ static int part() { return threadIdx.x / Spacing % kLanes; }
  __device__ static int run_index(int run) { return run * kLanes + part(); }

  __device__ bool has_run(int run) const {
    return value() < head_.args.shape.value_dim && 4 * run_index(run) < head_.args.shape.key_dim;
  }

  __device__ float4* place(StateId state, int run) const {
    return reinterpret_cast<float4*>(head_.matrix(state) + value() * head_.args.shape.key_dim) +
           run_index(run);
  }

  const RecurrentHead& head_;
  int first_value_;  // Of the block.
  float4 runs_[kRuns];
};

using StateRow = SpacedStateRow<1>;

}  // namespace stoker::cuda
