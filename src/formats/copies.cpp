#include "formats/copies.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "formats/assembly.h"

namespace stoker {
namespace {

int columns_in(std::span<const IndexRange> runs) {
  return std::transform_reduce(runs.begin(), runs.end(), 0, std::plus{},
                               [](IndexRange run) { return run.count; });
}

// The columns that share one of the copy's FP8 scales, which are F32 and by row.
int fp8_group(const StoredTensor& matrix, std::span<const IndexRange> runs) {
  if (matrix.scales.bytes.empty() || matrix.scales.block_columns >= matrix.columns()) return columns_in(runs);
  auto group = static_cast<int>(matrix.scales.block_columns);
  for (const IndexRange run : runs) group = std::gcd(group, std::gcd(run.first, run.count));
  return group;
}

bool is_stored_fp8(const StoredTensor& matrix) { return matrix.type == DType::kF8E4M3 && !matrix.unrounded; }

std::array<IndexRange, 1> all_columns(const StoredTensor& matrix) {
  return {{{0, static_cast<int>(matrix.columns())}}};
}

// Takes a row of assembled FP8 apart again.
void split_fp8(const std::byte* blocks, DType type, IndexRange columns, int group, std::byte* codes,
               std::byte* scales) {
  const DTypeInfo& block = info(type);
  for (int column = columns.first; column < columns.end();
       column += block.block_length, blocks += block.block_bytes) {
    std::memcpy(scales + column / group * sizeof(float), blocks, sizeof(float));
    std::memcpy(codes + column, blocks + sizeof(float), block.block_length);
  }
}

// Into `place` among the columns of `copy`, whose bytes start at `memory` and are followed by any scales.
void copy_run(const StoredTensor& matrix, IndexRange rows, IndexRange run, int place,
              const StoredTensor& copy, std::byte* memory) {
  constexpr int kRowsAtOnce = 64;
  const DType type = assembled_type(matrix, run);
  if (type == copy.type && run.count == copy.columns()) return assemble(matrix, rows, run, memory);
  const size_t run_bytes = stored_bytes(type, run.count);
  std::vector<std::byte> blocks(kRowsAtOnce * run_bytes);
  for (int row = 0; row < rows.count; ++row) {
    if (row % kRowsAtOnce == 0)
      assemble(matrix, {rows.first + row, std::min(kRowsAtOnce, rows.count - row)}, run, blocks.data());
    const std::byte* from = &blocks[row % kRowsAtOnce * run_bytes];
    std::byte* to = memory + stored_bytes(copy.type, row * copy.columns());
    if (type == copy.type) {
      std::memcpy(to + stored_bytes(type, place), from, run_bytes);
    } else {
      std::byte* scales = memory + copy.bytes.size() + row * copy.scales.bytes.size() / rows.count;
      split_fp8(from, type, {place, run.count}, static_cast<int>(copy.scales.block_columns), to, scales);
    }
  }
}

}  // namespace

size_t copy_bytes(const StoredTensor& matrix) {
  if (is_stored_fp8(matrix)) return matrix.file_bytes();
  return copy_bytes(matrix, {0, static_cast<int>(matrix.rows())}, all_columns(matrix));
}

StoredTensor copy_matrix(const StoredTensor& matrix, std::byte* memory) {
  if (!is_stored_fp8(matrix))
    return copy_matrix(matrix, {0, static_cast<int>(matrix.rows())}, all_columns(matrix), memory);
  StoredTensor copy = matrix;
  copy.file_backed = false;
  copy.bytes = {memory, matrix.bytes.size()};
  copy.scales.bytes = {memory + matrix.bytes.size(), matrix.scales.bytes.size()};
  std::ranges::copy(matrix.scales.bytes, std::ranges::copy(matrix.bytes, memory).out);
  return copy;
}

size_t copy_bytes(const StoredTensor& matrix, IndexRange rows, std::span<const IndexRange> runs) {
  const int64_t count = int64_t{rows.count} * columns_in(runs);
  const int64_t floats = matrix.type == DType::kF8E4M3  ? count / fp8_group(matrix, runs)
                         : matrix.factors.bytes.empty() ? 0
                                                        : 1;
  return stored_bytes(matrix.type, count) + floats * sizeof(float);
}

StoredTensor copy_matrix(const StoredTensor& matrix, IndexRange rows, std::span<const IndexRange> runs,
                         std::byte* memory) {
  const int columns = columns_in(runs);
  StoredTensor copy{.name = matrix.name,
                    .type = matrix.type,
                    .shape = {rows.count, columns},
                    .bytes = {memory, stored_bytes(matrix.type, int64_t{rows.count} * columns)},
                    .has_fp8_activations = matrix.has_fp8_activations};
  const std::span floats = std::span(memory, copy_bytes(matrix, rows, runs)).subspan(copy.bytes.size());
  if (matrix.type == DType::kF8E4M3) {
    copy.packing = Packing::kRows;
    copy.scales = {DType::kF32, floats, 1, fp8_group(matrix, runs)};
  } else if (!floats.empty()) {
    const float factor = matrix.factor(rows.first);
    std::memcpy(floats.data(), &factor, sizeof(factor));
    copy.factors = {DType::kF32, floats, rows.count, columns};
  }
  for (int place = 0; const IndexRange run : runs) {
    copy_run(matrix, rows, run, place, copy, memory);
    place += run.count;
  }
  return copy;
}

}  // namespace stoker
