#pragma once

#include <memory>

#include "device/cuda/layout.h"
#include "device/cuda/runtime.h"

namespace stoker::cuda {

// out[tokens, outputs] = input * weights^T
struct BlasProduct {
  Weights input;    // Row-major, with a row for each token. Both operands are BF16, or both FP8.
  Weights weights;  // The scales of FP8 count unless `per_row` is 0.
  std::byte* out;
  DType out_type;  // F32 or BF16.
  int out_columns;
  const void* bias = nullptr;  // [outputs], of `out_type`
  bool has_gelu = false;       // After the bias, by the approximation with tanh.
};

// Dense products by cuBLASLt, which is loaded at run time so that Stoker starts where it is missing.
class Blas {
 public:
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;

  // Throws Error if the library cannot be loaded.
  explicit Blas(const Queue& queue);
  ~Blas();

  // For FP8, that depends on the card and on the library's version.
  bool can_multiply(const BlasProduct& product);

  void multiply(const BlasProduct& product);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stoker::cuda
