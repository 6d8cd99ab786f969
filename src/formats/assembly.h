#pragma once

#include <cstddef>

#include "base/index_range.h"
#include "formats/weight_view.h"

// Safetensors keeps a quantised weight's codes, scales and zero points in separate tensors, in an order that
// depends on the scheme. Assembly puts them side by side, in blocks like GGUF's, so that devices need not
// know the schemes. All of this is safe from any thread.
namespace stoker {

// True of all FP8, which gets a scale beside each block even if the file has none.
inline bool needs_assembly(const StoredTensor& tensor) {
  return tensor.packing != Packing::kBlocks || tensor.type == DType::kF8E4M3;
}
bool needs_assembly(const WeightView& view);

// The tensor's own type, but for FP8. That becomes F8G64 where the columns allow it, and otherwise F8G32, for
// which they must be a multiple of 32.
DType assembled_type(const StoredTensor& tensor, IndexRange columns);
DType assembled_type(const WeightView& view);

// Writes the rectangle row by row, in blocks of its assembled_type. `out` is aligned as those are. The factor
// is left out. What needs no assembly is copied. AWQ and GPTQ go fastest with 64 rows or more at a time.
void assemble(const StoredTensor& tensor, IndexRange rows, IndexRange columns, std::byte* out);
void assemble(const WeightView& view, std::byte* out);

// Part of a row of any tensor, with all scales and the factor applied.
void decode_row(const StoredTensor& tensor, int row, IndexRange columns, float* out);

}  // namespace stoker
