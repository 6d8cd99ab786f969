#include "device/cpu/stored/matrix.h"

#include <algorithm>

#include "base/error.h"
#include "device/cpu/stored/product.h"
#include "formats/assembly.h"

namespace stoker::cpu {
namespace {

// Every row meets all tokens of a pass, so these should stay in the cache. A matrix is read again while it is
// still in RAM, so passes cost no reading from disk.
constexpr int kTokensPerStoredPass = 64;

}  // namespace

StoredMatrix::StoredMatrix(MatrixParts parts, const Kernels& kernels)
    : CpuMatrix(total_rows(parts), parts.front().columns.count) {
  int first_row = 0;
  for (const WeightView& part : parts) {
    STOKER_CHECK(part.columns.count == inputs());
    const StoredTensor& tensor = *part.tensors.front();
    check_stored_width(tensor, part.columns);
    const DType type = assembled_type(part);
    const bool is_in_place = !needs_assembly(part);
    parts_.push_back({tensor, part.rows, part.columns, type, kernels.stored_format(type),
                      is_in_place ? part.row(0).data() : nullptr, is_in_place ? part.row_stride() : 0,
                      first_row});
    first_row += part.rows.count;
  }
}

size_t StoredMatrix::scratch_bytes(int tokens, int inputs) {
  return std::min(tokens, kTokensPerStoredPass) * converted_bytes(inputs);
}

void StoredMatrix::unpack_row(int row, float* out) const {
  STOKER_CHECK(row >= 0 && row < outputs());
  const Part& part =
      *std::ranges::find_if(parts_, [&](const Part& p) { return row < p.first_row + p.tensor_rows.count; });
  decode_row(part.tensor, part.tensor_rows.first + row - part.first_row, part.columns, out);
}

void StoredMatrix::multiply(View<const float> input, float* out, std::span<std::byte> scratch,
                            ThreadPool& pool) const {
  for (int first = 0; first < input.rows; first += kTokensPerStoredPass) {
    const int tokens = std::min(kTokensPerStoredPass, input.rows - first);
    const Part* previous = nullptr;
    for (const Part& part : parts_) {
      if (previous == nullptr || previous->type != part.type) {
        pool.for_each(tokens, divide_up(kNumbersPerClaim, inputs()), [&](int token, int /*thread*/) {
          part.format.convert(input.row(first + token), inputs(),
                              &scratch[token * converted_bytes(inputs())]);
        });
      }
      multiply_part(part, scratch.data(), {out + ptrdiff_t{first} * outputs(), tokens, outputs()}, pool);
      previous = &part;
    }
  }
}

void StoredMatrix::multiply_part(const Part& part, const std::byte* converted, View<float> out,
                                 ThreadPool& pool) const {
  const std::byte* tokens[kTokensPerStoredPass];
  for (int token = 0; token < out.rows; ++token)
    tokens[token] = converted + token * converted_bytes(inputs());
  pool.for_each(divide_up(part.tensor_rows.count, kStoredTaskRows), 1, [&](int task, int /*thread*/) {
    const int first = task * kStoredTaskRows;
    const int rows = std::min(kStoredTaskRows, part.tensor_rows.count - first);
    const std::byte* stored = part.data + first * part.row_stride;
    multiply_stored(part.format, part.tensor, part.tensor_rows.first + first, part.columns.first,
                    {stored, rows, inputs(), part.row_stride, stored + rows * part.row_stride, tokens,
                     out.rows, out.data + part.first_row + first, out.columns});
  });
}

}  // namespace stoker::cpu
