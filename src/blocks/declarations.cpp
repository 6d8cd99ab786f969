#include "blocks/declarations.h"

#include "base/error.h"

namespace stoker {

const Matrix& MatrixWeight::operator*() const {
  STOKER_CHECK(split.kind == MatrixSplit::Kind::kNone);
  return *loaded;
}

PartialSums MatrixWeight::multiply(Device& device, Activations input) const {
  if (split.kind == MatrixSplit::Kind::kNone) return device.multiply(input, *loaded);
  if (split.kind == MatrixSplit::Kind::kVocabulary)
    return split.collective->all_gather(device.multiply(input, *loaded), split.rows_of_ranks);
  const size_t row_bytes = stored_bytes(device.activation_type(), input.columns);
  return split.collective->all_reduce_rows({0, input.rows}, outputs(), [&](IndexRange rows) {
    return device.multiply(
        {static_cast<std::byte*>(input.data) + rows.first * row_bytes, rows.count, input.columns}, *loaded);
  });
}

}  // namespace stoker
