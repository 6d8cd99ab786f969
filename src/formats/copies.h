#pragma once

#include <cstddef>
#include <span>

#include "base/index_range.h"
#include "formats/stored_tensor.h"

// Copies of matrices that need neither the file nor, unless they are FP8, assembly. They keep their type, so
// a device takes them as it would the originals.
namespace stoker {

size_t copy_bytes(const StoredTensor& matrix);
StoredTensor copy_matrix(const StoredTensor& matrix, std::byte* memory);

// Of some rows, the columns of all `runs` side by side. Each run is whole blocks.
size_t copy_bytes(const StoredTensor& matrix, IndexRange rows, std::span<const IndexRange> runs);
StoredTensor copy_matrix(const StoredTensor& matrix, IndexRange rows, std::span<const IndexRange> runs,
                         std::byte* memory);

}  // namespace stoker
