#include "device/cuda/matrix.h"

#include <algorithm>

#include "base/error.h"

namespace stoker::cuda {
namespace {

Weights shape_on_gpu(const StoredTensor& tensor) {
  const DType type = info(tensor.type).block_length == 1 ? DType::kBF16 : tensor.type;
  return {nullptr, type, static_cast<int>(tensor.rows()), static_cast<int>(tensor.columns())};
}

size_t bytes_of(const Weights& weights) { return weight_bytes(weights.type, weights.rows, weights.inputs); }

bool can_continue(const Weights& first, const Weights& second) {
  return first.type == second.type && (first.type == DType::kBF16 || first.rows % kPanelRows == 0);
}

}  // namespace

size_t matrix_bytes(MatrixParts parts) {
  size_t bytes = 0;
  for (const StoredTensor* part : parts) bytes += bytes_of(shape_on_gpu(*part));
  return bytes;
}

MatrixLoader::MatrixLoader(const Queue& queue)
    : queue_(queue), uploader_(queue.stream), staging_(allocate_on_gpu(queue, kStagingBytes)) {}

std::unique_ptr<GpuMatrix> MatrixLoader::load(MatrixParts parts) {
  const StoredTensor& first = *parts.front();
  if (first.columns() % 8 != 0) {
    fail("tensor {} has {} columns, and the CUDA kernels need a multiple of 8. Use --device cpu.", first.name,
         first.columns());
  }
  int outputs = 0;
  for (const StoredTensor* part : parts) outputs += static_cast<int>(part->rows());
  auto matrix = std::make_unique<GpuMatrix>(outputs, static_cast<int>(first.columns()));
  matrix->memory = allocate_on_gpu(queue_, matrix_bytes(parts));

  std::byte* next = matrix->memory.get();
  for (const StoredTensor* part : parts) {
    Weights weights = shape_on_gpu(*part);
    weights.data = next;
    next += bytes_of(weights);
    load_rows(*part, weights);
    part->release_pages();
    if (!matrix->segments.empty() && can_continue(matrix->segments.back(), weights)) {
      matrix->segments.back().rows += weights.rows;
    } else {
      matrix->segments.push_back(weights);
    }
  }
  return matrix;
}

void MatrixLoader::load_rows(const StoredTensor& tensor, const Weights& out) {
  if (tensor.type == DType::kBF16) {
    uploader_.upload(out.data, tensor.bytes);
    return;
  }
  const size_t row_bytes = stored_bytes(tensor.type, out.inputs);
  const int batch_rows = static_cast<int>(kStagingBytes / row_bytes / kPanelRows) * kPanelRows;
  if (batch_rows == 0) fail("tensor {} is too wide for the CUDA kernels: {} columns.", tensor.name, out.inputs);
  for (int first = 0; first < out.rows; first += batch_rows) {
    const int rows = std::min(batch_rows, out.rows - first);
    uploader_.upload(staging_.get(), tensor.bytes.subspan(first * row_bytes, rows * row_bytes));
    pack(queue_, staging_.get(), tensor.type, {out.data + weight_bytes(out.type, first, out.inputs), out.type, rows, out.inputs});
  }
  // Kernels read weights without waiting for the kernel before them, so none may follow `pack` directly.
  check(cudaMemsetAsync(staging_.get(), 0, 1, queue_.stream), "order the repacking");
}

}  // namespace stoker::cuda
