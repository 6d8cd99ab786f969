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

size_t VectorWeight::size() const {
  size_t stored = 0;
  for (const WeightView& part : parts) stored += static_cast<size_t>(part.rows.count) * part.columns.count;
  return given.size() + stored / step;
}

std::vector<float> VectorWeight::read() const {
  std::vector<float> numbers = given;
  numbers.reserve(size());
  for (const WeightView& part : parts) {
    const std::vector<float> stored = decode(part);
    for (size_t i = first; i < stored.size(); i += step)
      numbers.push_back(convert ? convert(stored[i]) : stored[i]);
  }
  return numbers;
}

}  // namespace stoker
