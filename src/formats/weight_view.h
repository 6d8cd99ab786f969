#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/index_range.h"
#include "formats/stored_tensor.h"

namespace stoker {

// A matrix of weights, [outputs, inputs], as a rectangle within a checkpoint's tensors. It copies nothing, so
// a fused tensor is taken apart, and a matrix is shared out between devices, by cutting views. The tensors
// must outlive it.
struct WeightView {
  DType encoding = DType::kF32;
  std::vector<const StoredTensor*> tensors;  // One, which knows where its scales lie.
  IndexRange rows;
  IndexRange columns;

  // All of a tensor. Its last dimension gives the columns, so a vector is one row.
  static WeightView of(const StoredTensor& tensor);

  // Both count from the start of this view. `cut_columns` throws Error if it would split a quantised block.
  WeightView cut_rows(IndexRange kept) const;
  WeightView cut_columns(IndexRange kept) const;

  size_t bytes() const;  // Of the rectangle alone, in blocks of `encoding`.

  // What every number, or every product with the matrix, must still be multiplied by. It is 1 but for NVFP4.
  float factor() const;

  // These three are for views that need no assembly: see assembly.h.
  std::span<const std::byte> row(int index) const;
  size_t row_stride() const;  // Bytes from the start of one row to that of the next.

  // The rectangle's bytes in order, in as few pieces as it lies in.
  std::vector<std::span<const std::byte>> pieces() const;

  // The whole rows that the rectangle lies in, as a tensor of their own; all rows if its scales lie apart.
  StoredTensor stored_rows() const;

  bool operator==(const WeightView&) const = default;
};

// Row by row, with all scales and the factor applied.
std::vector<float> decode(const WeightView& view);

}  // namespace stoker
