#pragma once

#include <array>

#include "device/cpu/kernels/simd.h"
#include "formats/grid_blocks.h"

// Turns the points of the IQ1, IQ2 and IQ3_XXS grids into levels, for both layouts of weights. Each 16-bit
// lane works on an octet. Its eight levels come out in four vectors, of which the jth has numbers j and j +
// 4, so activations are put in that order too.
namespace stoker::cpu::STOKER_ISA {

using Octets [[gnu::vector_size(sizeof(Words))]] = uint16_t;
constexpr int kOctetLanes = 2 * kLanes;

// Added to the levels, which makes them unsigned.
constexpr int kGridOffset = 64;

template <typename Block>
constexpr bool kIsShiftedGrid = requires(const Block& block) { block.is_lowered(0); };

// A point's first half of coordinates is in the low byte.
template <typename Block>
alignas(64) constexpr auto kGridDigits = [] {
  std::array<uint16_t, Block::kPoints + 1> table{};  // A gather reads a whole word.
  for (int point = 0; point < Block::kPoints; ++point) {
    if constexpr (Block::kPointLength == 8) {
      table[point] = Block::digits(point);
    } else {
      for (int i = 0; i < 4; ++i) table[point] |= iq3_xxs_digit(point, i) << 4 * i;
    }
  }
  return table;
}();

// By digit, with the sign or the shift in the highest of the four bits.
template <typename Block>
constexpr auto kGridLevels = [] {
  std::array<uint8_t, 16> levels{};
  for (int digit = 0; digit < (Block::kPointLength == 8 ? 3 : 8); ++digit) {
    const int magnitude = Block::kPointLength == 8 ? iq2_magnitude(digit) : iq3_xxs_magnitude(digit);
    levels[digit] = kGridOffset + (kIsShiftedGrid<Block> ? 8 * digit - 7 : magnitude);
    levels[8 + digit] = kGridOffset + (kIsShiftedGrid<Block> ? 8 * digit - 9 : -magnitude);
  }
  return levels;
}();

template <int Entries>
STOKER_INLINE Octets look_up_shorts(const uint16_t* table, Octets indices) {
#if defined(__AVX512F__)
  // Even for the largest grid, a tree of permutations is no slower than gathering.
  if constexpr (Entries == 64) {
    return Octets(
        _mm512_permutex2var_epi16(load<__m512i>(table), __m512i(indices), load<__m512i>(table + 32)));
  } else {
    return Octets(
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(Entries / 2)),
                                __m512i(look_up_shorts<Entries / 2>(table, indices)),
                                __m512i(look_up_shorts<Entries / 2>(table + Entries / 2, indices))));
  }
#elif defined(__AVX2__)
  const auto* words = reinterpret_cast<const int*>(table);
  const __m256i even = _mm256_i32gather_epi32(words, __m256i(Words(indices) & 0xffff), 2);
  const __m256i odd = _mm256_i32gather_epi32(words, __m256i(Words(indices) >> 16), 2);
  return Octets(_mm256_blend_epi16(even, _mm256_slli_epi32(odd, 16), 0xaa));
#else
  STOKER_UNROLL for (int lane = 0; lane < kOctetLanes; ++lane) indices[lane] = table[indices[lane]];
  return indices;
#endif
}

// Calls use(j, levels) for the four vectors. IQ3_XXS has an octet's two points in the two bytes of `points`.
// `signs` has four bits in each byte: those of numbers 0 to 3, then of 4 to 7. For IQ1, all eight are the
// shift.
template <typename Block, typename Use>
STOKER_INLINE void expand_points(Octets points, Octets signs, const Use& use) {
  const auto digits_of = [](Octets indices) {
    return look_up_shorts<Block::kPoints>(kGridDigits<Block>.data(), indices);
  };
  const auto emit = [&](int j, Octets digits) {
    use(j, look_up_bytes(kGridLevels<Block>.data(), Words(digits | (signs << (3 - j) & 0x0808))));
  };
  if constexpr (Block::kPointLength == 8) {
    const Octets digits = digits_of(points);
    STOKER_UNROLL for (int j = 0; j < 4; ++j) emit(j, digits >> 2 * j & 0x0303);
  } else {
    const Octets first = digits_of(points & 0xff);
    const Octets second = digits_of(points >> 8);
    const Octets halves[] = {(first & 0xff) | second << 8, first >> 8 | (second & 0xff00)};
    STOKER_UNROLL for (int j = 0; j < 4; ++j) emit(j, halves[j / 2] >> j % 2 * 4 & 0x0707);
  }
}

// Puts the activations of `Count` octets in the order of the levels.
template <int Count>
STOKER_INLINE void interleave_octets(int8_t* codes) {
  int8_t plain[8 * Count];
  std::memcpy(plain, codes, sizeof(plain));
  for (int octet = 0; octet < Count; ++octet) {
    STOKER_UNROLL for (int i = 0; i < 8; ++i) codes[i % 4 * 2 * Count + 2 * octet + i / 4] =
        plain[8 * octet + i];
  }
}

}  // namespace stoker::cpu::STOKER_ISA
