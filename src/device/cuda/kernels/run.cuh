#pragma once

#include "device/cuda/kernels/mma.cuh"

// A few neighbouring numbers of a row, as one thread loads, computes and stores them.
namespace stoker::cuda {

constexpr int kRun = 8;  // 16 bytes in half precision.

struct alignas(16) Run {
  float at[kRun];

  template <typename Function>
  __device__ static Run of(Function function) {
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] = function(i);
    return run;
  }

  __device__ Run operator+(const Run& other) const {
    return of([&](int i) { return at[i] + other.at[i]; });
  }

  __device__ Run operator*(const Run& other) const {
    return of([&](int i) { return at[i] * other.at[i]; });
  }

  __device__ Run operator*(float factor) const {
    return of([&](int i) { return at[i] * factor; });
  }

  __device__ float dot(const Run& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum += at[i] * other.at[i];
    return sum;
  }

  __device__ float squares() const { return dot(*this); }
};

__device__ inline Run load(const float* numbers) { return *reinterpret_cast<const Run*>(numbers); }

__device__ inline Run load(const __nv_bfloat16* numbers) {
  const uint4 bits = *reinterpret_cast<const uint4*>(numbers);
  const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
  return Run::of(
      [&](int i) { return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000); });
}

template <typename Number, int InFlight>
__device__ Run load_parts(const PartialSums& sums, int row, int column) {
  const size_t part_stride = size_t{1} * sums.rows * sums.columns;
  const Number* first = static_cast<const Number*>(sums.data) + size_t{1} * row * sums.columns + column;
  if (sums.parts == 1) return load(first);
  Run total{};
  for (int part = 0; part < sums.parts; part += InFlight) {
    Run runs[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i)
      runs[i] = part + i < sums.parts ? load(first + (part + i) * part_stride) : Run{};
#pragma unroll
    for (const Run& run : runs) total = total + run;
  }
  return total;
}

template <int InFlight = 4>
__device__ Run load(const PartialSums& sums, int row, int column) {
  return sums.type == DType::kF32 ? load_parts<float, InFlight>(sums, row, column)
                                  : load_parts<__nv_bfloat16, InFlight>(sums, row, column);
}

__device__ inline void store(float* out, const Run& run) { *reinterpret_cast<Run*>(out) = run; }

__device__ inline void store(__nv_bfloat16* out, const Run& run) {
  const auto pair = [&](int i) { return bits_of(__floats2bfloat162_rn(run.at[i], run.at[i + 1])); };
  *reinterpret_cast<uint4*>(out) = {pair(0), pair(2), pair(4), pair(6)};
}

// Numbers that are too large become the largest. A NaN stays one, so that it reaches the logits and is
// reported.
__device__ inline void store(__half* out, const Run& run) {
  const __half2 largest = __float2half2_rn(65504);
  const auto pair = [&](int i) {
    return bits_of(__hmin2_nan(__hmax2_nan(__floats2half2_rn(run.at[i], run.at[i + 1]), -largest), largest));
  };
  *reinterpret_cast<uint4*>(out) = {pair(0), pair(2), pair(4), pair(6)};
}

template <typename Number>
__device__ Number* place_in(const Activations& activations, int row, int column) {
  return static_cast<Number*>(activations.data) + size_t{1} * row * activations.columns + column;
}

// The fast sine is exact only near zero, and positions reach millions of radians.
__device__ inline float2 cosine_and_sine(float angle) {
  const float turns = rintf(angle * 0.15915494F);
  const float rest = fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle));
  return {__cosf(rest), __sinf(rest)};
}

}  // namespace stoker::cuda
