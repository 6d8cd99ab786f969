#include "formats/weight_view.h"

#include <functional>
#include <numeric>

#include "base/error.h"
#include "formats/assembly.h"

namespace stoker {
namespace {

IndexRange within(IndexRange outer, IndexRange kept) {
  STOKER_CHECK(kept.first >= 0 && kept.count > 0 && kept.end() <= outer.count);
  return {outer.first + kept.first, kept.count};
}

}  // namespace

WeightView WeightView::of(const StoredTensor& tensor) {
  const int64_t rows =
      std::reduce(tensor.shape.begin(), tensor.shape.end() - 1, int64_t{1}, std::multiplies{});
  return {.encoding = tensor.type,
          .tensors = {&tensor},
          .rows = {0, static_cast<int>(rows)},
          .columns = {0, static_cast<int>(tensor.columns())}};
}

WeightView WeightView::cut_rows(IndexRange kept) const {
  return {encoding, tensors, within(rows, kept), columns};
}

WeightView WeightView::cut_columns(IndexRange kept) const {
  const int block = column_multiple(encoding);
  if (kept.first % block != 0 || kept.count % block != 0) {
    fail("tensor {} is stored as {}, in blocks of {} columns, and cannot be cut to columns {} to {}.",
         tensors.front()->name, info(encoding).name, block, kept.first, kept.end() - 1);
  }
  return {encoding, tensors, rows, within(columns, kept)};
}

float WeightView::factor() const { return tensors.front()->factor(rows.first); }

std::span<const std::byte> WeightView::row(int index) const {
  STOKER_CHECK(!needs_assembly(*this));
  return tensors.front()->bytes.subspan(
      (rows.first + index) * row_stride() + stored_bytes(encoding, columns.first),
      stored_bytes(encoding, columns.count));
}

size_t WeightView::row_stride() const { return stored_bytes(encoding, tensors.front()->columns()); }

size_t WeightView::bytes() const { return rows.count * stored_bytes(encoding, columns.count); }

std::vector<std::span<const std::byte>> WeightView::pieces() const {
  if (columns.count == tensors.front()->columns()) return {{row(0).data(), bytes()}};
  std::vector<std::span<const std::byte>> parts(rows.count);
  for (int i = 0; i < rows.count; ++i) parts[i] = row(i);
  return parts;
}

StoredTensor WeightView::stored_rows() const {
  const StoredTensor& tensor = *tensors.front();
  return needs_assembly(tensor) ? tensor : tensor.slice(rows.first, rows.count);
}

std::vector<float> decode(const WeightView& view) {
  const StoredTensor& tensor = *view.tensors.front();
  const size_t length = view.columns.count;
  std::vector<float> numbers(view.rows.count * length);
  for (int i = 0; i < view.rows.count; ++i)
    decode_row(tensor, view.rows.first + i, view.columns, &numbers[i * length]);
  return numbers;
}

}  // namespace stoker
