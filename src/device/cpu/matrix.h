#pragma once

#include <cstddef>
#include <span>

#include "device/cpu/thread_pool.h"
#include "device/operations.h"

namespace stoker::cpu {

// Dense weights in either of the CPU's layouts.
class CpuMatrix : public Matrix {
 public:
  using Matrix::Matrix;

  virtual void unpack_row(int row, float* out) const = 0;

  // out[tokens, outputs] = input * transpose(*this). Each layout says how much `scratch` it needs.
  virtual void multiply(View<const float> input, float* out, std::span<std::byte> scratch,
                        ThreadPool& pool) const = 0;
};

}  // namespace stoker::cpu
