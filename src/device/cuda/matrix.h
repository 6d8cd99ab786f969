#pragma once

#include <vector>

#include "device/cuda/kernels/weights.h"

namespace stoker::cuda {

struct GpuMatrix final : Matrix {
  using Matrix::Matrix;

  std::vector<Weights> segments;  // Runs of rows of one type, in order.
  Buffer memory;
};

}  // namespace stoker::cuda
