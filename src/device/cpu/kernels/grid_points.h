#pragma once

#include <array>

#include "device/cpu/kernels/simd.h"
#include "formats/blocks.h"

// Turns the points of the IQ1, IQ2 and IQ3 grids into levels, for both layouts of weights. Each 16-bit
// lane works on an octet. Its eight levels come out in four vectors, of which the jth has numbers j and j +
// 4, so activations are put in that order too.
namespace stoker::cpu::STOKER_ISA {

using Octets [[gnu::vector_size(sizeof(Words))]] = uint16_t;
constexpr int kOctetLanes = 2 * kLanes;

// Added to the levels, which makes them unsigned.
constexpr int kGridOffset = 64;

template <typename Block>
constexpr bool kIsShiftedGrid = requires(const Block& block) { block.is_lowered(0); };

// IQ3's points have four coordinates, so an octet has two.
template <typename Block>
constexpr int kPointsPerOctet = requires { Block::digits(0); } ? 1 : 2;

template <typename Block>
constexpr int kGridPoints = Block::kPoints;
template <>
inline constexpr int kGridPoints<BlockIQ3_S> = 512;

// A point's first half of coordinates is in the low byte.
template <typename Block>
alignas(64) constexpr auto kGridDigits = [] {
  std::array<uint16_t, kGridPoints<Block> + 1> table{};  // A gather reads a whole word.
  for (int point = 0; point < kGridPoints<Block>; ++point) {
    if constexpr (kPointsPerOctet<Block> == 1) {
      table[point] = Block::digits(point);
    } else {
      for (int i = 0; i < 4; ++i)
        table[point] |= (Block::kGrid ? iq3_xxs_digit(point, i) : iq3_magnitude(point, i) / 2) << 4 * i;
    }
  }
  return table;
}();

// By digit, with the sign or the shift in the highest of the four bits.
template <typename Block>
constexpr auto kGridLevels = [] {
  constexpr bool kIsIq3 = kPointsPerOctet<Block> == 2;
  std::array<uint8_t, 16> levels{};
  for (int digit = 0; digit < (kIsIq3 ? 8 : 3); ++digit) {
    const int magnitude = !kIsIq3        ? iq2_magnitude(digit)
                          : Block::kGrid ? iq3_xxs_magnitude(digit)
                                         : 2 * digit + 1;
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

template <typename Block>
STOKER_INLINE Octets digits_of(Octets points) {
  return look_up_shorts<kGridPoints<Block>>(kGridDigits<Block>.data(), points);
}

// Replaces many points by their digits. Plain loads outrun gathers and large trees, if their results are
// read as vectors only much later.
template <typename Block, int Count>
STOKER_INLINE void look_up_digits(uint16_t* points) {
  if constexpr (kLanes == 16 && kGridPoints<Block> <= 1024) {
    for (int i = 0; i < Count; i += kOctetLanes)
      store(points + i, digits_of<Block>(load<Octets>(points + i)));
  } else {
    using Eight [[gnu::vector_size(16)]] = uint16_t;
    STOKER_UNROLL for (int first = 0; first < Count; first += 8) {
      Eight digits{};
      STOKER_UNROLL for (int i = 0; i < 8; ++i) {
        const auto four = load<uint64_t>(points + first + i / 4 * 4);  // The loads are the limit.
        digits[i] = kGridDigits<Block>[four >> i % 4 * 16 & 0xffff];
      }
      store(points + first, digits);
    }
  }
}

// The jth vector of levels. `digits` are those of each octet's kPointsPerOctet points. `signs` has four bits
// in each byte: those of numbers 0 to 3, then of 4 to 7. For IQ1, all eight are the shift.
template <typename Block>
STOKER_INLINE Words grid_levels(const Octets* digits, Octets signs, int j) {
  Octets own = digits[0] >> 2 * j & 0x0303;
  if constexpr (kPointsPerOctet<Block> == 2) {
    const Octets pairs = j < 2 ? (digits[0] & 0xff) | digits[1] << 8 : digits[0] >> 8 | (digits[1] & 0xff00);
    own = pairs >> j % 2 * 4 & 0x0707;
  }
  return look_up_bytes(kGridLevels<Block>.data(), Words(own | (signs << (3 - j) & 0x0808)));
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
