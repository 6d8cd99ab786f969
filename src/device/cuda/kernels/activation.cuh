#pragma once

#include "device/cuda/kernels/launch.cuh"
#include "device/operations.h"

namespace stoker::cuda {

// activation(gate) * up. The comparisons let a NaN through, so that it reaches the logits and is reported.
__device__ inline float gated(Activation activation, float gate, float up) {
  float argument = gate;
  if (activation == Activation::kGeluTanh) {
    argument *= kGeluLinear + kGeluCubic * gate * gate;
  } else if (activation == Activation::kClampedSwiglu) {
    if (gate > kSwigluLimit) gate = kSwigluLimit;
    if (fabsf(up) > kSwigluLimit) up = copysignf(kSwigluLimit, up);
    argument = kSwigluAlpha * gate;
    up += 1;
  }
  return __fdividef(gate, 1 + __expf(-argument)) * up;
}

}  // namespace stoker::cuda
