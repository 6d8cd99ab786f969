#pragma once

#include <memory>

#include "device/cuda/runtime.h"

namespace stoker::cuda {

// Dense BF16 products by cuBLASLt, which is loaded at run time so that Stoker starts where it is missing.
class Blas {
 public:
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;

  // Throws Error if the library cannot be loaded.
  explicit Blas(const Queue& queue);
  ~Blas();

  // out[tokens, outputs] = input * weights^T, in F32 or BF16.
  void multiply(const Activations& input, const std::byte* weights, int outputs, DType out_type,
                std::byte* out);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stoker::cuda
