#pragma once

#include <cstddef>
#include <vector>

#include "device/cpu/kernels.h"
#include "device/cpu/matrix.h"
#include "device/device.h"

namespace stoker::cpu {

// Weights that stay where the checkpoint has them, which must outlive this.
class StoredMatrix final : public CpuMatrix {
 public:
  StoredMatrix(MatrixParts parts, const Kernels& kernels);

  // Enough for the `scratch` of `multiply`, whatever the types.
  static size_t scratch_bytes(int tokens, int inputs);

  void unpack_row(int row, float* out) const override;
  void multiply(View<const float> input, float* out, std::span<std::byte> scratch,
                ThreadPool& pool) const override;

 private:
  struct Part {
    StoredTensor tensor;
    IndexRange tensor_rows;
    IndexRange columns;
    DType type;  // As assembled.
    StoredFormat format;
    const std::byte* data;  // Null if it needs assembly.
    size_t row_stride;
    int first_row;
  };

  void multiply_part(const Part& part, const std::byte* converted, View<float> out, ThreadPool& pool) const;

  std::vector<Part> parts_;
};

}  // namespace stoker::cpu
