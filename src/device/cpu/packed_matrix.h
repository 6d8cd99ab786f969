#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/cpu/kernels.h"
#include "device/cpu/matrix.h"
#include "device/device.h"

namespace stoker::cpu {

// Weights in panels of interleaved rows, at about the size that they have in the file.
class PackedMatrix final : public CpuMatrix {
 public:
  // Copies `parts` and releases their pages. Throws Error.
  PackedMatrix(MatrixParts parts, const Kernels& kernels, ThreadPool& pool);

  static size_t bytes(MatrixParts parts, const Kernels& kernels);
  // Enough for the `tiles` of `multiply`, whatever the types.
  static size_t tile_bytes(int tokens, int inputs, const Kernels& kernels);

  std::span<const std::byte> memory() const { return {panels_.get(), bands_.back().end_offset()}; }

  void unpack_row(int row, float* out) const override;
  void multiply(View<const float> input, float* out, std::span<std::byte> tiles,
                ThreadPool& pool) const override;

 private:
  // Consecutive rows of one type.
  struct Band {
    DType type;  // As assembled.
    WeightFormat format;
    int blocks;  // Per row.
    int first_row;
    int rows;
    size_t offset;  // Into panels_.
    float factor = 1;

    int panels() const;
    size_t panel_bytes() const { return blocks * format.panel_block_bytes; }
    size_t end_offset() const { return offset + panels() * panel_bytes(); }
  };

  class BandProduct;

  static std::vector<Band> lay_out(MatrixParts parts, const Kernels& kernels);
  std::byte* panel(const Band& band, int index) const;
  void pack(Band& band, MatrixParts parts, ThreadPool& pool);

  std::vector<Band> bands_;
  Buffer panels_;
};

}  // namespace stoker::cpu
