#pragma once

#include <array>
#include <bit>

#include "device/cpu/kernels/simd.h"
#include "formats/blocks.h"

// What the two layouts of quantised weights share. Byte products want one unsigned operand, so an offset is
// added to a weight's level, and its share is taken off the sum.
namespace stoker::cpu::STOKER_ISA {

template <typename Block>
constexpr auto kLevelRange = [] {
  std::pair range{0, 0};
  for (int code = 0; code < 1 << Block::kBits; ++code)
    range = {std::min(range.first, Block::level(code)), std::max(range.second, Block::level(code))};
  return range;
}();

template <typename Block>
constexpr int kLevelOffset = -kLevelRange<Block>.first;

template <typename Block>
constexpr int kLargestLevel = [] {
  if constexpr (requires { Block::kLargestLevel; }) return Block::kLargestLevel;
  return std::max(kLevelOffset<Block>, kLevelRange<Block>.second);
}();

// Of a level with that offset.
template <typename Block>
constexpr int kLevelBits =
    std::bit_width(static_cast<unsigned>(kLevelRange<Block>.second + kLevelOffset<Block>));

// For types whose levels are looked up.
template <typename Block, int Offset>
constexpr auto kLevelTable = [] {
  std::array<uint8_t, 16> levels{};
  for (int code = 0; code < 1 << Block::kBits; ++code) levels[code] = Block::level(code) + Offset;
  return levels;
}();

// A 256th of each number's value. NaN comes out as a number.
STOKER_INLINE Floats load_shrunk_e4m3(const uint8_t* from) {
  using SignedBytes [[gnu::vector_size(kLanes)]] = int8_t;
  return from_halves(__builtin_convertvector(load<SignedBytes>(from), Halves) << 7 & 0xbfff);
}

}  // namespace stoker::cpu::STOKER_ISA
