#pragma once

#include "base/index_range.h"
#include "device/cpu/stored/kernels.h"
#include "formats/stored_tensor.h"

namespace stoker::cpu {

// Throws Error if `multiply_stored` cannot take these columns.
void check_stored_width(const StoredTensor& tensor, IndexRange columns);

// Runs `product` on the part of `tensor` that starts at that row and column, and applies the tensor's factor.
// If the tensor needs assembly, that happens a few rows at a time, and the product's own rows are not looked
// at.
void multiply_stored(const StoredFormat& format, const StoredTensor& tensor, int first_row, int first_column,
                     const StoredProduct& product);

}  // namespace stoker::cpu
