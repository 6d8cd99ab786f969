#pragma once

#include <cmath>

#include "device/cpu/kernels/simd.h"
#include "device/operations.h"

// Arithmetic on rows of floats that several operations share.
namespace stoker::cpu::STOKER_ISA {

STOKER_INLINE float* row_of(const Activations& activations, int row) {
  return static_cast<float*>(activations.data) + ptrdiff_t{row} * activations.columns;
}

STOKER_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
STOKER_INLINE Floats silu(Floats x) { return x / (1 + exp(-x)); }

STOKER_INLINE Floats activate(Activation activation, Floats x) {
  return activation == Activation::kSilu ? silu(x) : x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
}

STOKER_INLINE Floats gated(Activation activation, Floats gate, Floats up) {
  if (activation != Activation::kClampedSwiglu) return activate(activation, gate) * up;
  const Floats limit = splat(kSwigluLimit);
  gate = min(limit, gate);
  return gate * sigmoid(kSwigluAlpha * gate) * (min(limit, max(-limit, up)) + 1);
}

inline float dot(const float* left, const float* right, int count) {
  Floats sums{};
  for_vectors(count,
              [&](int i, int lanes) { sums = fma(load(left + i, lanes), load(right + i, lanes), sums); });
  return sum_of_lanes(sums);
}

// `weight` may be null.
inline void rms_normalize(const float* numbers, int count, const float* weight, float epsilon, float* out) {
  const float scale = 1 / std::sqrt(dot(numbers, numbers, count) / count + epsilon);
  for_vectors(count, [&](int i, int lanes) {
    const Floats x = load(numbers + i, lanes) * scale;
    store(out + i, weight ? x * load(weight + i, lanes) : x, lanes);
  });
}

}  // namespace stoker::cpu::STOKER_ISA
