#pragma once

#include <bit>

#include "device/cpu/kernels/product.h"

namespace stoker::cpu::STOKER_ISA {

// `Count` unsigned fields of `Bits` bits for each row of a panel, with no bit to spare. A row owns one 32-bit
// word in each line. Four consecutive fields, a quad, lie at the same place in the four bytes of a word, so a
// shift and a mask yield them for a whole vector of rows. Fields of 3, 5 and 6 bits have a low and a high
// part in lines of their own.
template <int Bits, int Count>
class BitPlanes {
 public:
  void set(int row, const uint8_t* fields) {
    uint32_t words[kLines] = {};
    STOKER_UNROLL for (int quad = 0; quad < Count / 4; ++quad) {
      const auto bytes = load<uint32_t>(fields + 4 * quad);
      words[low_line(quad)] |= (bytes & mask(kLowBits)) << quad * kLowBits % 8;
      if constexpr (kHighBits > 0) {
        words[high_line(quad)] |= (bytes >> kLowBits & mask(kHighBits)) << quad * kHighBits % 8;
      }
    }
    STOKER_UNROLL for (int line = 0; line < kLines; ++line) lines_[line][row] = words[line];
  }

  // The counterpart of `quad`, for fields that are whole bytes.
  STOKER_INLINE void set_quad(int row, int index, Words bytes) {
    static_assert(Bits == 8);
    store(&lines_[index][row], bytes);
  }

  int field(int row, int index) const { return quad<uint32_t>(row, index / 4) >> index % 4 * 8 & 0xff; }

  // One byte per field, for the rows from `row` on that fit a Word.
  template <typename Word = Words>
  STOKER_INLINE Word quad(int row, int index) const {
    const Word low = load<Word>(&lines_[low_line(index)][row]) >> index * kLowBits % 8 & mask(kLowBits);
    if constexpr (kHighBits == 0) {
      return low;
    } else {
      const auto high = load<Word>(&lines_[high_line(index)][row]);
      const int shift = kLowBits - index * kHighBits % 8;
      return low | ((shift >= 0 ? high << shift : high >> -shift) & mask(kHighBits) << kLowBits);
    }
  }

 private:
  static constexpr int kLowBits = std::bit_floor(unsigned{Bits});
  static constexpr int kHighBits = Bits - kLowBits;
  static constexpr int kLines = Count * Bits / 32;
  static_assert(Count * kLowBits % 32 == 0 && Count * kHighBits % 32 == 0);

  static constexpr uint32_t mask(int bits) { return 0x01010101U * ((1U << bits) - 1); }
  static constexpr int low_line(int quad) { return quad * kLowBits / 8; }
  static constexpr int high_line(int quad) { return Count * kLowBits / 32 + quad * kHighBits / 8; }

  uint32_t lines_[kLines][kPanelRows];
};

}  // namespace stoker::cpu::STOKER_ISA
