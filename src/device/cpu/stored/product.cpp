#include "device/cpu/stored/product.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"
#include "device/cpu/kernels.h"
#include "formats/assembly.h"

namespace stoker::cpu {
namespace {

// On the stack, of which only what is used is touched.
constexpr size_t kMostAssembledBytes = 256 * kKiB;

size_t assembled_row_bytes(const StoredTensor& tensor, IndexRange columns) {
  return stored_bytes(assembled_type(tensor, columns), columns.count);
}

// Not inlined, so that other products do not pay for the large frame.
[[gnu::noinline]] void multiply_assembled(const StoredFormat& format, const StoredTensor& tensor,
                                          int first_row, int first_column, const StoredProduct& product) {
  alignas(kCacheLine) std::byte blocks[kMostAssembledBytes];
  const IndexRange columns{first_column, product.inputs};
  StoredProduct part = product;
  part.rows = part.next_rows = blocks;
  part.row_stride = assembled_row_bytes(tensor, columns);
  // Of rows that lie in order, a kernel fetches the next few from RAM while it multiplies as many.
  const bool is_in_order = tensor.packing != Packing::kColumns && tensor.packing < Packing::kGptq;
  const size_t file_stride = tensor.bytes.size() / tensor.rows();
  const auto step = static_cast<int>(is_in_order ? divide_up(kStoredFetchAheadBytes, part.row_stride)
                                                 : kMostAssembledBytes / part.row_stride);
  for (int done = 0; done < product.row_count; done += step, part.out += step) {
    part.row_count = std::min(step, product.row_count - done);
    assemble(tensor, {first_row + done, part.row_count}, columns, blocks);
    if (is_in_order) part.next_rows = tensor.bytes.data() + (first_row + done + part.row_count) * file_stride;
    format.multiply(part);
  }
}

}  // namespace

void check_stored_width(const StoredTensor& tensor, IndexRange columns) {
  if (!needs_assembly(tensor) || assembled_row_bytes(tensor, columns) <= kMostAssembledBytes) return;
  fail("tensor {} is too wide to be multiplied where it lies: {} columns. Use --load-mode read.", tensor.name,
       columns.count);
}

void multiply_stored(const StoredFormat& format, const StoredTensor& tensor, int first_row, int first_column,
                     const StoredProduct& product) {
  if (needs_assembly(tensor)) {
    multiply_assembled(format, tensor, first_row, first_column, product);
  } else {
    format.multiply(product);
  }
  if (tensor.factors.bytes.empty()) return;
  const float factor = tensor.factor(first_row);
  for (int token = 0; token < product.token_count; ++token) {
    for (int row = 0; row < product.row_count; ++row) product.out[token * product.out_stride + row] *= factor;
  }
}

}  // namespace stoker::cpu
