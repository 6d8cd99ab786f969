#include "formats/assembly.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "formats/blocks.h"

namespace stoker {
namespace {

using SixteenBytes [[gnu::vector_size(16)]] = uint8_t;
using TwoLongs [[gnu::vector_size(16)]] = uint64_t;

template <typename T>
T element(const void* array, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

// Moves 32 nibbles that follow each other to the places of packed_field<4, Run>.
template <int Run>
void reorder_nibbles(const void* from, uint8_t* to) {
  const auto pairs = element<SixteenBytes>(from, 0);
  const SixteenBytes even = pairs & 15;
  const SixteenBytes odd = pairs >> 4;
  const auto first =
      TwoLongs(__builtin_shufflevector(even, odd, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
  const auto second = TwoLongs(
      __builtin_shufflevector(even, odd, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
  const TwoLongs result = Run == 16 ? first | second << 4
                                    : __builtin_shufflevector(first, second, 0, 2) |
                                          __builtin_shufflevector(first, second, 1, 3) << 4;
  std::memcpy(to, &result, sizeof(result));
}

// The common types without a call, since a scale may serve as few as 16 bytes.
float scale_at(const BlockValues& scales, int64_t index) {
  if (scales.bytes.empty()) return 1;
  if (scales.type == DType::kBF16) return bf16_to_float(element<uint16_t>(scales.bytes.data(), index));
  if (scales.type == DType::kF16) return half_to_float(element<uint16_t>(scales.bytes.data(), index));
  return scales.type == DType::kF32 ? element<float>(scales.bytes.data(), index) : scales.at(index);
}

// Columns that share a scale.
int64_t group_length(const StoredTensor& tensor) {
  return tensor.scales.bytes.empty() ? tensor.columns() : tensor.scales.block_columns;
}

// Calls body(column, end, group, index of the scale) for each group that a row's `columns` touch.
template <typename Body>
void for_groups(const StoredTensor& tensor, int row, IndexRange columns, const Body& body) {
  const int64_t length = group_length(tensor);
  const int64_t first_scale = row / tensor.scales.block_rows * divide_up(tensor.columns(), length);
  for (int64_t column = columns.first, group = column / length; column < columns.end(); ++group) {
    const int64_t end = std::min<int64_t>((group + 1) * length, columns.end());
    body(column, end, group, first_scale + group);
    column = end;
  }
}

void assemble_row(const StoredTensor& tensor, int row, IndexRange columns, BlockMXFP4* out) {
  const int64_t first = (row * tensor.columns() + columns.first) / BlockMXFP4::kLength;
  const std::byte* scales = tensor.scales.bytes.data();
  const std::byte* codes = tensor.bytes.data();
  for (int64_t index = first; index < first + columns.count / BlockMXFP4::kLength; ++index, ++out) {
    out->scale_e8m0 = element<uint8_t>(scales, index);
    reorder_nibbles<16>(codes + 16 * index, out->codes);
  }
}

void assemble_row(const StoredTensor& tensor, int row, IndexRange columns, BlockNVFP4* out) {
  const int64_t first = (row * tensor.columns() + columns.first) / BlockNVFP4::kLength;
  const std::byte* scales = tensor.scales.bytes.data();
  const std::byte* codes = tensor.bytes.data();
  for (int64_t index = first; index < first + columns.count / BlockNVFP4::kLength; ++index, ++out) {
    const auto four_scales = element<uint32_t>(scales, index);
    std::memcpy(out->scales_e4m3, &four_scales, sizeof(four_scales));
    reorder_nibbles<8>(codes + 32 * index, out->codes);
    reorder_nibbles<8>(codes + 32 * index + 16, out->codes + 16);
    if ((four_scales & 0x80808080) == 0) continue;
    // The block's scales have no sign, so the codes take it over.
    for (int i = 0; i < 32; ++i) out->codes[i] ^= (out->scales_e4m3[i / 8] >> 7) * 0x88;
  }
}

// The scale is the whole row's, so that a cut of a matrix holds the same numbers.
template <int Length>
void round_row(const StoredTensor& floats, int row, IndexRange columns, Fp8Block<Length>* out) {
  std::vector<float> numbers(floats.columns());
  decode_row(floats, row, {0, static_cast<int>(numbers.size())}, numbers.data());
  int32_t largest = 0;  // As bits, whose maximum the compiler may find with vectors.
  for (const float number : numbers) largest = std::max(largest, std::bit_cast<int32_t>(number) & INT32_MAX);
  const float scale = std::max(std::bit_cast<float>(largest), 1e-30F) / kLargestE4M3;
  for (int column = columns.first; column < columns.end(); column += Length, ++out) {
    Fp8Block<Length> block{.scale_float = scale};
    for (int i = 0; i < Length; ++i) block.codes[i] = float_to_e4m3(numbers[column + i] / scale);
    *out = block;
  }
}

template <int Length>
void assemble_row(const StoredTensor& tensor, int row, IndexRange columns, Fp8Block<Length>* out) {
  if (tensor.unrounded) return round_row(*tensor.unrounded, row / tensor.row_step, columns, out);
  const std::byte* codes = &tensor.bytes[row * tensor.columns()];
  for_groups(tensor, row, columns, [&](int64_t column, int64_t end, int64_t /*group*/, int64_t index) {
    for (const float scale = scale_at(tensor.scales, index); column < end; column += Length, ++out) {
      out->scale_float = scale;
      std::memcpy(out->codes, codes + column, Length);
    }
  });
}

// compressed-tensors has signed bytes, or words that hold the unsigned zero points of consecutive rows.
template <int Bits>
uint32_t row_major_zero(const StoredTensor& tensor, int row, int64_t group, int64_t scale_index) {
  constexpr int kMiddle = 1 << (Bits - 1);
  constexpr int kPerWord = 32 / Bits;
  const std::span<const std::byte> zeros = tensor.zeros.bytes;
  if (zeros.empty()) return kMiddle;
  if (tensor.zeros.type == DType::kI8) return element<int8_t>(zeros.data(), scale_index) + kMiddle;
  const int64_t groups = divide_up(tensor.columns(), tensor.scales.block_columns);
  return element<uint32_t>(zeros.data(), row / kPerWord * groups + group) >> row % kPerWord * Bits;
}

// From codes that follow each other.
template <int Bits, int Length>
void set_codes(const std::byte* codes, uint8_t flipped, IntegerBlock<Bits, Length>& block) {
  for (size_t i = 0; i < sizeof(block.codes); i += 16) {
    if constexpr (Bits == 4) {
      reorder_nibbles<16>(codes + i, block.codes + i);
    } else {
      const SixteenBytes bytes = element<SixteenBytes>(codes + i, 0) ^ flipped;
      std::memcpy(block.codes + i, &bytes, sizeof(bytes));
    }
  }
}

template <int Bits, int Length>
void assemble_row(const StoredTensor& tensor, int row, IndexRange columns, IntegerBlock<Bits, Length>* out) {
  const std::byte* codes = &tensor.bytes[row * tensor.columns() * Bits / 8];
  const uint8_t flipped = tensor.packing == Packing::kSignedRows ? 0x80 : 0;
  for_groups(tensor, row, columns, [&](int64_t column, int64_t end, int64_t group, int64_t index) {
    const uint32_t joined =
        out->join(scale_at(tensor.scales, index), row_major_zero<Bits>(tensor, row, group, index));
    for (; column < end; column += Length, ++out) {
      out->scale_and_zero = joined;
      set_codes(codes + column * Bits / 8, flipped, *out);
    }
  });
}

// Of the eight outputs in one of AWQ's words, the even ones take the low half.
constexpr int awq_nibble(int output) { return output % 8 / 2 + output % 2 * 4; }

template <int Bits>
uint32_t transposed_zero(const StoredTensor& tensor, int row, int64_t group) {
  constexpr int kPerWord = 32 / Bits;
  constexpr uint32_t kOnes = Bits == 4 ? 0x11111111 : 0x01010101;
  if (tensor.zeros.bytes.empty()) return 1 << (Bits - 1);
  auto word = element<uint32_t>(tensor.zeros.bytes.data(), (group * tensor.rows() + row) / kPerWord);
  // GPTQModel subtracts from the whole word, so a zero point of 0 borrows from its neighbour.
  if (tensor.packing == Packing::kGptq) word += kOnes;
  return word >> (tensor.packing == Packing::kAwq ? awq_nibble(row) : row % kPerWord) * Bits;
}

// The codes of one block of each of 64 rows, which fill whole cache lines of a transposed tensor.
template <int Bits, int Length>
class TransposedTile {
 public:
  static constexpr int kRows = 64;

  // `rows` start and end at multiples of 8, or at the tensor's end.
  TransposedTile(const StoredTensor& tensor, IndexRange rows, int64_t column) {
    for (int word = 0; word < kWords; ++word) {
      const int64_t input = column + int64_t{word} * 32 / Bits;
      if (tensor.packing == Packing::kAwq) {
        read_awq(tensor, rows, input, word);
        continue;
      }
      const std::byte* words = &tensor.bytes[4 * (input * Bits / 32 * tensor.rows() + rows.first)];
      for (int row = 0; row < rows.count; ++row) words_[row][word] = element<uint32_t>(words, row);
    }
  }

  const std::byte* codes(int row) const { return reinterpret_cast<const std::byte*>(words_[row]); }

 private:
  static constexpr int kWords = Length * Bits / 32;
  using EightWords [[gnu::vector_size(32)]] = uint32_t;

  // Transposes eight squares of 8 by 8 nibbles at once, by swapping ever larger corners.
  void read_awq(const StoredTensor& tensor, IndexRange rows, int64_t input, int word) {
    EightWords lines[8] = {};
    for (int i = 0; i < 8; ++i) {
      const std::byte* line = &tensor.bytes[((input + i) * tensor.rows() + rows.first) / 2];
      std::memcpy(&lines[i], line, rows.count == kRows ? sizeof(EightWords) : rows.count / 2);
    }
    for (int distance = 1; const uint32_t mask : {0x0f0f0f0fU, 0x00ff00ffU, 0x0000ffffU}) {
      for (int i = 0; i < 8; ++i) {
        if ((i & distance) != 0) continue;
        const EightWords difference = ((lines[i] >> 4 * distance) ^ lines[i + distance]) & mask;
        lines[i + distance] ^= difference;
        lines[i] ^= difference << 4 * distance;
      }
      distance *= 2;
    }
    for (int output = 0; output < 8; ++output) {
      for (int square = 0; square < 8; ++square)
        words_[8 * square + output][word] = lines[awq_nibble(output)][square];
    }
  }

  uint32_t words_[kRows][kWords];
};

template <int Bits, int Length>
void assemble_transposed(const StoredTensor& tensor, IndexRange rows, IndexRange columns,
                         IntegerBlock<Bits, Length>* out) {
  using Tile = TransposedTile<Bits, Length>;
  const int64_t blocks = columns.count / Length;
  const auto end = static_cast<int>(std::min<int64_t>(round_up(rows.end(), 8), tensor.rows()));
  for (int first = rows.first / 8 * 8; first < end; first += Tile::kRows) {
    for (int64_t index = 0; index < blocks; ++index) {
      const int64_t column = columns.first + index * Length;
      const int64_t group = column / tensor.scales.block_columns;
      const Tile tile(tensor, {first, std::min(Tile::kRows, end - first)}, column);
      for (int row = std::max(first, rows.first); row < std::min(first + Tile::kRows, rows.end()); ++row) {
        auto& block = out[(row - rows.first) * blocks + index];
        block.scale_and_zero = block.join(scale_at(tensor.scales, group * tensor.rows() + row),
                                          transposed_zero<Bits>(tensor, row, group));
        set_codes(tile.codes(row - first), 0, block);
      }
    }
  }
}

template <typename Block>
void assemble_blocks(const StoredTensor& tensor, IndexRange rows, IndexRange columns, Block* out) {
  STOKER_CHECK(columns.first % Block::kLength == 0 && columns.count % Block::kLength == 0);
  if constexpr (requires { assemble_transposed(tensor, rows, columns, out); }) {
    if (tensor.packing >= Packing::kGptq) return assemble_transposed(tensor, rows, columns, out);
  }
  if constexpr (requires { assemble_row(tensor, 0, columns, out); }) {
    for (int row = rows.first; row < rows.end(); ++row, out += columns.count / Block::kLength)
      assemble_row(tensor, row * tensor.row_step, columns, out);
  }
}

// A few rows at a time, so that what is written stays in the cache.
template <typename Bits>
void transpose_floats(const StoredTensor& tensor, IndexRange rows, IndexRange columns, Bits* out) {
  constexpr int kRowsAtOnce = 16;
  const int64_t step = tensor.row_step;
  for (int first = 0; first < rows.count; first += kRowsAtOnce) {
    for (int64_t column = 0; column < columns.count; ++column) {
      const int64_t start = (columns.first + column) * tensor.rows() + rows.first;
      for (int64_t row = first; row < std::min(first + kRowsAtOnce, rows.count); ++row)
        out[row * columns.count + column] = element<Bits>(tensor.bytes.data(), (start + row) * step);
    }
  }
}

const std::byte* blocks_in_place(const StoredTensor& tensor, int row, int column) {
  return &tensor.bytes[stored_bytes(tensor.type, row * tensor.columns() + column)];
}

}  // namespace

bool needs_assembly(const WeightView& view) { return needs_assembly(*view.tensors.front()); }

DType assembled_type(const StoredTensor& tensor, IndexRange columns) {
  if (tensor.type != DType::kF8E4M3) return tensor.type;
  const bool fits = (group_length(tensor) | columns.first | columns.count) % BlockF8G64::kLength == 0;
  return fits ? DType::kF8G64 : DType::kF8G32;
}

DType assembled_type(const WeightView& view) {
  return view.encoding == DType::kF8E4M3 ? assembled_type(*view.tensors.front(), view.columns)
                                         : view.encoding;
}

void assemble(const StoredTensor& tensor, IndexRange rows, IndexRange columns, std::byte* out) {
  if (tensor.packing == Packing::kColumns) {
    if (tensor.type == DType::kF32)
      return transpose_floats(tensor, rows, columns, reinterpret_cast<uint32_t*>(out));
    return transpose_floats(tensor, rows, columns, reinterpret_cast<uint16_t*>(out));
  }
  if (needs_assembly(tensor)) {
    return visit_block_type(assembled_type(tensor, columns), [&]<typename Block>(std::type_identity<Block>) {
      assemble_blocks(tensor, rows, columns, reinterpret_cast<Block*>(out));
    });
  }
  const size_t row_bytes = stored_bytes(tensor.type, columns.count);
  for (int row = rows.first; row < rows.end(); ++row, out += row_bytes)
    std::memcpy(out, blocks_in_place(tensor, row, columns.first), row_bytes);
}

void assemble(const WeightView& view, std::byte* out) {
  assemble(*view.tensors.front(), view.rows, view.columns, out);
}

void decode_row(const StoredTensor& tensor, int row, IndexRange columns, float* out) {
  const std::span<float> numbers(out, columns.count);
  if (tensor.type == DType::kF8E4M3 && !tensor.unrounded) {
    decode(tensor.type, blocks_in_place(tensor, row, columns.first), numbers);
    for_groups(tensor, row, columns, [&](int64_t column, int64_t end, int64_t /*group*/, int64_t index) {
      const float scale = scale_at(tensor.scales, index);
      for (float& number : numbers.subspan(column - columns.first, end - column)) number *= scale;
    });
  } else if (needs_assembly(tensor)) {
    const DType type = assembled_type(tensor, columns);
    std::vector<std::byte> blocks(stored_bytes(type, columns.count));
    assemble(tensor, {row, 1}, columns, blocks.data());
    decode(type, blocks.data(), numbers);
  } else {
    decode(tensor.type, blocks_in_place(tensor, row, columns.first), numbers);
  }
  if (tensor.factors.bytes.empty()) return;
  for (const float factor = tensor.factor(row); float& number : numbers) number *= factor;
}

}  // namespace stoker
