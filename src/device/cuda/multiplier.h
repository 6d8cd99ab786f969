#pragma once

#include <future>
#include <memory>

#include "device/cuda/blas.h"
#include "device/cuda/kernels/product.h"
#include "device/cuda/matrix.h"

namespace stoker::cuda {

// Chooses how to multiply: the fused kernel for few tokens. For many, FP8 or int8 products where the weights
// and the card suit them, and otherwise cuBLASLt in BF16, after unpacking.
class Multiplier {
 public:
  static size_t workspace_bytes(const WorkLimits& limits);

  Multiplier(const Queue& queue, const WorkLimits& limits);

  PartialSums multiply(const Activations& input, const GpuMatrix& matrix);

  // For the input of the last product, while the kernel that reads its sums still runs.
  static constexpr int kMostTokensBeside = 2;
  PartialSums multiply_beside(const Activations& input, const GpuMatrix& matrix);

  void linear(const LinearArgs& args);

 private:
  struct Sums {
    std::byte* data;
    DType type;
    int columns;
  };

  Blas& blas();
  void note_turn(const GpuMatrix& matrix);
  bool prefers_fused(const Activations& input, const GpuMatrix& matrix) const;
  DType sums_type(const Activations& input, const GpuMatrix& matrix) const;
  int room_for_floats(const Activations& input, const GpuMatrix& matrix) const;  // In parts.
  ProductShape fused_shape(const Activations& input, const GpuMatrix& matrix) const;
  ProductShape invariant_shape(const Activations& input, const GpuMatrix& matrix) const;
  PartialSums multiply_fused(const Activations& input, const GpuMatrix& matrix, const ProductShape& shape,
                             bool is_beside = false);
  void multiply_in_bf16(const Activations& input, std::span<const Weights> segments, const Sums& out);
  Weights as_bf16(std::span<const Weights> segments);

  bool is_inside_layer(const Activations& input, const GpuMatrix& matrix) const;
  bool suits_int8(const Activations& input, const GpuMatrix& matrix) const;
  PartialSums multiply_in_int8(const Activations& input, const GpuMatrix& matrix);
  bool suits_fp8(const Activations& input, const GpuMatrix& matrix);
  BlasProduct fp8_product(const Activations& input, const Weights& segment, int first_row, int outputs) const;
  PartialSums multiply_in_fp8(const Activations& input, const GpuMatrix& matrix);

  Queue queue_;
  WorkLimits limits_;
  std::future<std::unique_ptr<Blas>> loading_blas_;  // Beside the weights, until the first product.
  std::unique_ptr<Blas> blas_;
  Buffer sums_;
  Buffer converted_;  // Operands in the type of their product.
  std::weak_ptr<WeightsInTurn> last_turn_;
};

}  // namespace stoker::cuda
