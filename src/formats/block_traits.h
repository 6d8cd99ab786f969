#pragma once

#include <cstdint>

#include "formats/half.h"

// Quantised blocks all have one interface, so that a decoder or a repacker is a single template. With
// g = i / kGroup, number i of a block is
//
//   group_scale(block, g) * level(code(i)) - group_offset(block, g)
//
// Most blocks make both of a half and a small integer:
//
//   kUnit * half(super_scale()) * scale(g)   and   half(super_min()) * min(g)
//
// The others have float_scale(g) and, if kHasMin, zero(). Usable from CUDA device code.
namespace stoker {

// Fields of `Bits` bits lie in runs of `Run` bytes: the first `Run` fields take the lowest bits of each byte,
// the next `Run` the bits above them, and so on until the run is full.
template <int Bits, int Run>
constexpr int packed_field(const uint8_t* bytes, unsigned index) {
  constexpr unsigned kPerByte = 8 / Bits;
  const unsigned plane = index / Run;
  return (bytes[plane / kPerByte * Run + index % Run] >> (plane % kPerByte * Bits)) & ((1 << Bits) - 1);
}

// A block's constants, and defaults for the parts that it lacks.
template <int Length, int Group, int Bits, int Zero>
struct BlockTraits {
  static constexpr int kLength = Length;  // Numbers per block.
  static constexpr int kGroup = Group;    // Numbers that share a scale.
  static constexpr int kBits = Bits;      // Codes are 0 to 2^kBits - 1.
  static constexpr int kZero = Zero;      // The code of level 0, unless kLookup.
  static constexpr bool kHasMin = false;
  static constexpr bool kLookup = false;
  static constexpr bool kGrid = false;  // See grid_blocks.h.
  static constexpr float kUnit = 1;

  static constexpr int level(int code) { return code - kZero; }
  constexpr uint16_t super_min() const { return 0; }
  constexpr int scale(int /*group*/) const { return 1; }
  constexpr int min(int /*group*/) const { return 0; }
};

template <typename Block>
concept HasHalfScale = requires(const Block& block) { block.super_scale(); };

template <typename Block>
constexpr float group_scale(const Block& block, int group) {
  if constexpr (HasHalfScale<Block>) {
    return Block::kUnit * half_to_float(block.super_scale()) * block.scale(group);
  } else {
    return block.float_scale(group);
  }
}

template <typename Block>
constexpr float group_offset(const Block& block, int group) {
  if constexpr (!Block::kHasMin) {
    return 0;
  } else if constexpr (HasHalfScale<Block>) {
    return half_to_float(block.super_min()) * block.min(group);
  } else {
    return block.float_scale(group) * block.zero();
  }
}

template <typename Block>
constexpr float block_weight(const Block& block, int i) {
  const int group = i / Block::kGroup;
  const float scaled = group_scale(block, group) * Block::level(block.code(i));
  return Block::kHasMin ? scaled - group_offset(block, group) : scaled;
}

}  // namespace stoker
