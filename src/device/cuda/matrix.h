#pragma once

#include <vector>

#include "device/cuda/kernels/weights.h"
#include "device/cuda/uploader.h"

namespace stoker::cuda {

struct GpuMatrix final : Matrix {
  using Matrix::Matrix;

  std::vector<Weights> segments;  // Runs of rows of one type, in order.
  Buffer memory;
};

size_t matrix_bytes(MatrixParts parts);

// Uploads stored rows and repacks them on the GPU, behind the copies.
class MatrixLoader {
 public:
  static constexpr size_t kStagingBytes = size_t{64} << 20;

  explicit MatrixLoader(const Queue& queue);

  std::unique_ptr<GpuMatrix> load(MatrixParts parts);

 private:
  void load_rows(const StoredTensor& tensor, const Weights& out);

  Queue queue_;
  Uploader uploader_;
  Buffer staging_;
};

}  // namespace stoker::cuda
