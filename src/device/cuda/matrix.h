#pragma once

#include <memory>
#include <span>
#include <vector>

#include "device/cuda/kernels/weights.h"

namespace stoker::cuda {

// A matrix's memory, and that of the one which was multiplied after it the last time.
struct WeightsInTurn {
  std::span<const std::byte> bytes;
  std::weak_ptr<WeightsInTurn> next;
};

struct GpuMatrix final : Matrix {
  using Matrix::Matrix;

  std::vector<Weights> segments;  // Runs of rows of one type, in order.
  Buffer memory;
  std::shared_ptr<WeightsInTurn> turn;  // Null unless it has memory of its own.
};

}  // namespace stoker::cuda
