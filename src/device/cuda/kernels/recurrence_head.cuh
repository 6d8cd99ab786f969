#pragma once

#include "device/cuda/kernels/mma.cuh"
#include "device/cuda/kernels/recurrence.h"
#include "device/cuda/kernels/reduce.cuh"

// What one value head reads of a layer's projections and states.
namespace stoker::cuda {

constexpr int kPastInputs = kConvolutionTaps - 1;
constexpr float kUnitLengthEpsilon = 1e-6F;

// One column from `first_row` on. Past `count` rows come zeros.
template <int Rows>
__device__ void load_column(float (&out)[Rows], const PartialSums& sums, int first_row, int count,
                            int column) {
  const auto add_parts = [&](const auto* numbers) {
    numbers += ptrdiff_t{first_row} * sums.columns + column;
#pragma unroll 1
    for (int part = 0; part < sums.parts; ++part, numbers += ptrdiff_t{sums.rows} * sums.columns) {
#pragma unroll
      for (int i = 0; i < Rows; ++i) out[i] += i < count ? static_cast<float>(numbers[i * sums.columns]) : 0;
    }
  };
#pragma unroll
  for (float& number : out) number = 0;
  if (sums.type == DType::kF32) return add_parts(static_cast<const float*>(sums.data));
  add_parts(static_cast<const __nv_bfloat16*>(sums.data));
}

// The loads of the first parts, which are nearly always all, need no branch and so overlap.
__device__ inline float load_number(const PartialSums& sums, int row, int column) {
  constexpr int kAtOnce = 4;
  if (sums.type != DType::kF32 || sums.parts > kAtOnce) {
    float number[1];
    load_column(number, sums, row, 1, column);
    return number[0];
  }
  const float* first = static_cast<const float*>(sums.data) + ptrdiff_t{row} * sums.columns + column;
  float parts[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) parts[i] = i < sums.parts ? first[i * sums.rows * sums.columns] : 0;
  return parts[0] + parts[1] + parts[2] + parts[3];
}

// The last inputs to one channel's convolution, oldest first.
struct Window {
  float past[kPastInputs];

  __device__ float advance(float input, float4 taps) {
    const float sum = fmaf(taps.w, input, fmaf(taps.z, past[2], fmaf(taps.y, past[1], taps.x * past[0])));
    past[0] = past[1];
    past[1] = past[2];
    past[2] = input;
    return sum * sigmoid(sum);
  }
};

enum Role { kQuery, kKey, kValue, kConvolvedRoles };

struct Channel {
  bool is_present;
  int column;  // Of the projections.
  int place;   // In a row of the head's past inputs.
};

struct RecurrentHead {
  const GatedDeltaRuleArgs& args;
  int index;

  __device__ Channel channel(int role, int dim) const {
    const DeltaNetShape& shape = args.shape;
    const int first = role == kValue ? index * shape.value_dim : shape.key_head_of(index) * shape.key_dim;
    return {dim < (role == kValue ? shape.value_dim : shape.key_dim), role * shape.key_width() + first + dim,
            role * shape.key_dim + dim};
  }

  __device__ float4 taps(Channel channel) const {
    return reinterpret_cast<const float4*>(args.convolution)[channel.column];
  }

  __device__ float* matrix(StateId state) const {
    return reinterpret_cast<float*>(args.states.data + state * args.states.state_stride) +
           index * head_state_numbers(args.shape);
  }

  __device__ float& past_input(StateId state, int age_rank, Channel channel) const {
    const DeltaNetShape& shape = args.shape;
    return matrix(state)[shape.key_dim * shape.value_dim + age_rank * (2 * shape.key_dim + shape.value_dim) +
                         channel.place];
  }

  // As it stands before `row`, in a sequence that enters this step at `first_row` with the state `from`.
  __device__ Window window(Channel channel, StateId from, int first_row, int row) const {
    Window window;
#pragma unroll
    for (int i = 0; i < kPastInputs; ++i) {
      const int rank = row - first_row + i;
      window.past[i] = rank >= kPastInputs
                           ? load_number(args.projected, row - kPastInputs + i, channel.column)
                       : from != kNoState ? past_input(from, rank, channel)
                                          : 0;
    }
    return window;
  }

  __device__ void save(const Window& window, Channel channel, StateId to) const {
#pragma unroll
    for (int i = 0; i < kPastInputs; ++i) past_input(to, i, channel) = window.past[i];
  }

  __device__ int gate_column(int dim) const {
    return args.shape.convolved_width() + index * args.shape.value_dim + dim;
  }

  __device__ int beta_column() const {
    return args.shape.convolved_width() + args.shape.value_width() + index;
  }

  __device__ int dt_column() const { return beta_column() + args.shape.value_heads; }

  __device__ float log_decay(float dt) const {
    dt += args.dt_bias[index];
    return args.decay_rates[index] * (fmaxf(dt, 0) + log1pf(__expf(-fabsf(dt))));
  }

  // By a whole warp.
  __device__ float sum_of_squares(const float* answers) const {
    float squares = 0;
    for (int dim = threadIdx.x % kWarpSize; dim < args.shape.value_dim; dim += kWarpSize)
      squares = fmaf(answers[dim], answers[dim], squares);
    return reduce_lanes(squares, Add{});
  }

  // `squares` is the sum over the head's raw outputs.
  __device__ void store_output(int row, int dim, float raw, float squares, float gate) const {
    const float normalized = raw * rsqrtf(squares / args.shape.value_dim + args.epsilon) * args.norm[dim];
    static_cast<__nv_bfloat16*>(
        args.out.data)[size_t{1} * row * args.out.columns + index * args.shape.value_dim + dim] =
        __float2bfloat16(normalized * (args.has_sigmoid_gate ? 1 : gate) * sigmoid(gate));
  }
};

}  // namespace stoker::cuda
