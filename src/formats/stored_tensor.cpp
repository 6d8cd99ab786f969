#include "formats/stored_tensor.h"

#include <cstring>

#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "formats/copies.h"
#include "formats/weight_view.h"

namespace stoker {
namespace {

BlockValues slice_of_values(const StoredTensor& tensor, BlockValues values, int64_t first_row,
                            int64_t row_count) {
  if (values.bytes.empty()) return values;
  const int64_t first = first_row / values.block_rows;
  const int64_t count = divide_up(first_row + row_count, values.block_rows) - first;
  if (first_row % values.block_rows != 0 && count > 1) {
    fail("tensor {} has a scale for every {} rows, and cannot be cut at row {}. Use another quantisation.",
         tensor.name, values.block_rows, first_row);
  }
  const size_t row_bytes = stored_bytes(values.type, divide_up(tensor.columns(), values.block_columns));
  values.bytes = values.bytes.subspan(first * row_bytes, count * row_bytes);
  return values;
}

}  // namespace

float BlockValues::at(int64_t index) const {
  float number = 0;
  decode(type, &bytes[stored_bytes(type, index)], {&number, 1});
  return number;
}

float StoredTensor::factor(int64_t row) const {
  if (factors.bytes.empty()) return 1;
  const float stored = factors.at(row / factors.block_rows);
  return factors_divide ? 1 / stored : stored;
}

size_t StoredTensor::file_bytes() const {
  size_t total = 0;
  for (const std::span<const std::byte> part : parts()) total += part.size();
  return total / row_step;
}

// The schemes with zero points, or with transposed codes, have no stacks.
StoredTensor StoredTensor::slice(int64_t first_row, int64_t row_count) const {
  STOKER_CHECK((packing == Packing::kBlocks || packing == Packing::kRows) && row_step == 1 &&
               zeros.bytes.empty() && !unrounded);
  const size_t row_bytes = bytes.size() / WeightView::of(*this).rows.count;
  StoredTensor part = *this;
  part.shape = {row_count, columns()};
  part.bytes = bytes.subspan(first_row * row_bytes, row_count * row_bytes);
  part.scales = slice_of_values(*this, scales, first_row, row_count);
  part.factors = slice_of_values(*this, factors, first_row, row_count);
  return part;
}

StoredTensor StoredTensor::transposed() const {
  STOKER_CHECK(shape.size() == 2 && packing == Packing::kBlocks && is_plain_float(type));
  StoredTensor turned = *this;
  turned.shape = {columns(), rows()};
  turned.packing = Packing::kColumns;
  return turned;
}

StoredTensor StoredTensor::alternate_rows(int first_row) const {
  STOKER_CHECK(packing == Packing::kColumns || (packing == Packing::kRows && type == DType::kMXFP4));
  STOKER_CHECK(shape.size() == 2 && rows() % 2 == 0 && row_step == 1);
  StoredTensor half = *this;
  half.shape = {rows() / 2, columns()};
  half.row_step = 2;
  half.bytes = bytes.subspan(first_row *
                             (packing == Packing::kColumns ? stored_bytes(type, 1) : bytes.size() / rows()));
  half.scales.bytes = scales.bytes.subspan(first_row * scales.bytes.size() / rows());
  return half;
}

StoredTensor StoredTensor::rounded_to_fp8() const {
  STOKER_CHECK(shape.size() == 2 && is_plain_float(type));
  StoredTensor rounded = *this;
  rounded.type = DType::kF8E4M3;
  rounded.packing = Packing::kRows;
  rounded.has_fp8_activations = true;
  rounded.unrounded = std::make_shared<const StoredTensor>(*this);
  return rounded;
}

void StoredTensor::release_pages() const {
  if (!file_backed) return;
  for (const std::span<const std::byte> part : parts()) {
    if (part.empty()) continue;
    // A page shared with a neighbour goes too. It comes back from the file when it is next read.
    const size_t into_page = reinterpret_cast<uintptr_t>(part.data()) % sysconf(_SC_PAGESIZE);
    madvise(const_cast<std::byte*>(part.data()) - into_page, part.size() + into_page, MADV_DONTNEED);
  }
}

size_t StoredExpert::bytes() const { return copy_bytes(gate) + copy_bytes(up) + copy_bytes(down); }

std::vector<float> decode(const StoredTensor& tensor) { return decode(WeightView::of(tensor)); }

std::vector<int64_t> read_integers(const StoredTensor& tensor) {
  STOKER_CHECK(tensor.type == DType::kI32 || tensor.type == DType::kI64);
  const size_t size = info(tensor.type).block_bytes;
  std::vector<int64_t> numbers(tensor.bytes.size() / size);
  for (size_t i = 0; i < numbers.size(); ++i) {
    std::memcpy(&numbers[i], &tensor.bytes[i * size], size);
    if (tensor.type == DType::kI32) numbers[i] = static_cast<int32_t>(numbers[i]);
  }
  return numbers;
}

}  // namespace stoker
