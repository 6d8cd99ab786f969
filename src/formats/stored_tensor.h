#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/dtype.h"

namespace stoker {

// How a tensor's own bytes are laid out. From kRows on, they hold only codes, and the scales lie apart.
enum class Packing {
  kBlocks,      // Row by row, in blocks of the tensor's type.
  kColumns,     // Floats, column by column.
  kRows,        // Row by row. Of two nibbles, the low one comes first. Integers are offset to be unsigned.
  kSignedRows,  // Row by row, in signed bytes.
  kGptq,    // 32-bit words of consecutive inputs, [inputs / per word, outputs]. Zero points are 1 too low.
  kGptqV2,  // The same with true zero points.
  kAwq,     // 32-bit words of eight interleaved outputs, [inputs, outputs / 8].
};

// A tensor of its own with one number for each block of a matrix: a scale, a zero point or a factor.
struct BlockValues {
  DType type = DType::kF32;
  std::span<const std::byte> bytes;  // Empty if the matrix has none.
  int64_t block_rows = 1;            // The last block in either direction may be cut short.
  int64_t block_columns = 1;

  float at(int64_t index) const;  // For floats of any type.
};

// A tensor as it lies in a model file. Valid while its Checkpoint lives. A quantised weight that the file
// keeps in several tensors is one of these, with the name and shape of the unquantised weight.
struct StoredTensor {
  std::string name;
  DType type = DType::kF32;
  std::vector<int64_t> shape;        // Row-major: a matrix is [outputs, inputs].
  std::span<const std::byte> bytes;  // Mapped; nothing is read until it is touched.
  bool file_backed = false;

  Packing packing = Packing::kBlocks;
  int row_step = 1;  // 2 if another matrix has every other row of these bytes.
  BlockValues scales;
  BlockValues zeros;    // With the blocks of `scales`. Without them, integers are symmetric.
  BlockValues factors;  // One for the matrix, or for each of a stack, on top of all other scales.
  bool factors_divide = false;
  bool has_fp8_activations = false;  // It was calibrated for them, so a device may round its inputs to FP8.

  // If set, this is FP8 only once assembly has rounded these floats, and `bytes` are theirs.
  std::shared_ptr<const StoredTensor> unrounded;

  int64_t rows() const { return shape.front(); }
  int64_t columns() const { return shape.back(); }

  float factor(int64_t row) const;

  // `bytes`, then those of the scales, zero points and factors. Some may be empty.
  std::array<std::span<const std::byte>, 4> parts() const {
    return {bytes, scales.bytes, zeros.bytes, factors.bytes};
  }
  size_t file_bytes() const;  // Of all parts.

  // Some rows, counted through a whole stack, as a matrix of their own. Throws Error if they begin inside a
  // block of scales and end in another.
  StoredTensor slice(int64_t first_row, int64_t row_count) const;

  // For gpt-oss's experts. Only floats can be transposed, and only they or MXFP4 from safetensors taken
  // apart.
  StoredTensor transposed() const;
  StoredTensor alternate_rows(int first_row) const;  // The even ones or the odd ones.

  StoredTensor rounded_to_fp8() const;  // Of a matrix of floats.

  // Drops the mapped pages from this process's resident memory, once they have been copied elsewhere.
  // `bytes` stays readable. Does nothing unless `file_backed`.
  void release_pages() const;
};

// down(silu(gate(x)) * up(x)). Where a file stacks a layer's experts in one tensor, these are slices of it.
struct StoredExpert {
  StoredTensor gate, up, down;

  size_t bytes() const;  // Once it has been read into RAM.
};

std::vector<float> decode(const StoredTensor& tensor);

std::vector<int64_t> read_integers(const StoredTensor& tensor);  // Of type I32 or I64.

}  // namespace stoker
