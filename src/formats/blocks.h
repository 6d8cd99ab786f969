#pragma once

#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "formats/codebooks.h"
#include "formats/dtype.h"
#include "formats/half.h"

// GGUF's quantised blocks, byte for byte. All have one interface, so that a decoder or a repacker is a single
// template. With g = i / kGroup, number i of a block is
//
//   half(super_scale()) * scale(g) * level(code(i)) - half(super_min()) * min(g)
//
// Usable from CUDA device code.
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

  constexpr uint16_t super_min() const { return 0; }
  constexpr int scale(int /*group*/) const { return 1; }
  constexpr int min(int /*group*/) const { return 0; }
};

struct BlockQ4_0 : BlockTraits<32, 32, 4, 8> {
  uint16_t scale_half;
  uint8_t codes[16];

  constexpr int code(int i) const { return packed_field<4, 16>(codes, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
};

struct BlockQ4_1 : BlockTraits<32, 32, 4, 0> {
  static constexpr bool kHasMin = true;
  uint16_t scale_half;
  uint16_t min_half;
  uint8_t codes[16];

  constexpr int code(int i) const { return packed_field<4, 16>(codes, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr uint16_t super_min() const { return min_half; }
  constexpr int min(int /*group*/) const { return -1; }
};

struct BlockQ5_0 : BlockTraits<32, 32, 5, 16> {
  uint16_t scale_half;
  uint8_t high[4];
  uint8_t low[16];

  constexpr int code(int i) const { return packed_field<4, 16>(low, i) | packed_field<1, 1>(high, i) << 4; }
  constexpr uint16_t super_scale() const { return scale_half; }
};

struct BlockQ5_1 : BlockTraits<32, 32, 5, 0> {
  static constexpr bool kHasMin = true;
  uint16_t scale_half;
  uint16_t min_half;
  uint8_t high[4];
  uint8_t low[16];

  constexpr int code(int i) const { return packed_field<4, 16>(low, i) | packed_field<1, 1>(high, i) << 4; }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr uint16_t super_min() const { return min_half; }
  constexpr int min(int /*group*/) const { return -1; }
};

struct BlockQ8_0 : BlockTraits<32, 32, 8, 128> {
  uint16_t scale_half;
  int8_t levels[32];

  constexpr int code(int i) const { return levels[i] + kZero; }
  constexpr uint16_t super_scale() const { return scale_half; }
};

struct BlockQ2_K : BlockTraits<256, 16, 2, 0> {
  static constexpr bool kHasMin = true;
  uint8_t scales_and_mins[16];
  uint8_t codes[64];
  uint16_t scale_half;
  uint16_t min_half;

  constexpr int code(int i) const { return packed_field<2, 32>(codes, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr uint16_t super_min() const { return min_half; }
  constexpr int scale(int group) const { return scales_and_mins[group] & 15; }
  constexpr int min(int group) const { return scales_and_mins[group] >> 4; }
};

struct BlockQ3_K : BlockTraits<256, 16, 3, 4> {
  uint8_t high[32];
  uint8_t low[64];
  uint8_t scales_low[8];
  uint8_t scales_high[4];
  uint16_t scale_half;

  constexpr int code(int i) const { return packed_field<2, 32>(low, i) | packed_field<1, 32>(high, i) << 2; }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr int scale(int group) const {
    return (packed_field<4, 8>(scales_low, group) | packed_field<2, 4>(scales_high, group) << 4) - 32;
  }
};

// Eight scales and eight minimums of six bits. The first four of each have a byte to themselves, whose two
// spare bits complete the nibbles of the last four.
struct SixBitScales {
  uint8_t scales[4];
  uint8_t mins[4];
  uint8_t nibbles[4];

  constexpr int scale(int group) const {
    return group < 4 ? scales[group] & 63 : (nibbles[group - 4] & 15) | (scales[group - 4] >> 6) << 4;
  }
  constexpr int min(int group) const {
    return group < 4 ? mins[group] & 63 : (nibbles[group - 4] >> 4) | (mins[group - 4] >> 6) << 4;
  }
};

struct BlockQ4_K : BlockTraits<256, 32, 4, 0> {
  static constexpr bool kHasMin = true;
  uint16_t scale_half;
  uint16_t min_half;
  SixBitScales groups;
  uint8_t codes[128];

  constexpr int code(int i) const { return packed_field<4, 32>(codes, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr uint16_t super_min() const { return min_half; }
  constexpr int scale(int group) const { return groups.scale(group); }
  constexpr int min(int group) const { return groups.min(group); }
};

struct BlockQ5_K : BlockTraits<256, 32, 5, 0> {
  static constexpr bool kHasMin = true;
  uint16_t scale_half;
  uint16_t min_half;
  SixBitScales groups;
  uint8_t high[32];
  uint8_t low[128];

  constexpr int code(int i) const { return packed_field<4, 32>(low, i) | packed_field<1, 32>(high, i) << 4; }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr uint16_t super_min() const { return min_half; }
  constexpr int scale(int group) const { return groups.scale(group); }
  constexpr int min(int group) const { return groups.min(group); }
};

struct BlockQ6_K : BlockTraits<256, 16, 6, 32> {
  uint8_t low[128];
  uint8_t high[64];
  int8_t scales[16];
  uint16_t scale_half;

  constexpr int code(int i) const { return packed_field<4, 64>(low, i) | packed_field<2, 32>(high, i) << 4; }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr int scale(int group) const { return scales[group]; }
};

struct BlockIQ4_NL : BlockTraits<32, 32, 4, 0> {
  static constexpr bool kLookup = true;
  uint16_t scale_half;
  uint8_t codes[16];

  constexpr int code(int i) const { return packed_field<4, 16>(codes, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
};

struct BlockIQ4_XS : BlockTraits<256, 32, 4, 0> {
  static constexpr bool kLookup = true;
  uint16_t scale_half;
  uint8_t scales_high[2];
  uint8_t scales_low[4];
  uint8_t codes[128];

  constexpr int code(int i) const { return packed_field<4, 16>(codes, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr int scale(int group) const {
    return (packed_field<4, 1>(scales_low, group) | packed_field<2, 1>(scales_high, group) << 4) - 32;
  }
};

// Four numbers share a grid point. Their signed odd levels are presented as five-bit codes.
struct BlockIQ3_S : BlockTraits<256, 32, 5, 16> {
  uint16_t scale_half;
  uint8_t points_low[64];
  uint8_t points_high[8];
  uint8_t signs[32];
  uint8_t scales[4];

  constexpr int code(int i) const {
    const int magnitude =
        iq3_magnitude(points_low[i / 4] | packed_field<1, 1>(points_high, i / 4) << 8, i % 4);
    return packed_field<1, 1>(signs, i) ? kZero - magnitude : kZero + magnitude;
  }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr int scale(int group) const { return 2 * packed_field<4, 1>(scales, group) + 1; }
};

template <typename Block>
constexpr int block_level(int code) {
  return Block::kLookup ? iq4_level(code) : code - Block::kZero;
}

template <typename Block>
constexpr float block_weight(const Block& block, int i) {
  const int group = i / Block::kGroup;
  const float scaled =
      half_to_float(block.super_scale()) * block.scale(group) * block_level<Block>(block.code(i));
  return Block::kHasMin ? scaled - half_to_float(block.super_min()) * block.min(group) : scaled;
}

// Returns visitor(std::type_identity<BlockX>{}). `type` is a supported type other than F32, F16 and BF16.
template <typename Visitor>
decltype(auto) visit_block_type(DType type, Visitor&& visitor) {
  // clang-format off
  switch (type) {
    case DType::kQ4_0: return visitor(std::type_identity<BlockQ4_0>{});
    case DType::kQ4_1: return visitor(std::type_identity<BlockQ4_1>{});
    case DType::kQ5_0: return visitor(std::type_identity<BlockQ5_0>{});
    case DType::kQ5_1: return visitor(std::type_identity<BlockQ5_1>{});
    case DType::kQ8_0: return visitor(std::type_identity<BlockQ8_0>{});
    case DType::kQ2_K: return visitor(std::type_identity<BlockQ2_K>{});
    case DType::kQ3_K: return visitor(std::type_identity<BlockQ3_K>{});
    case DType::kQ4_K: return visitor(std::type_identity<BlockQ4_K>{});
    case DType::kQ5_K: return visitor(std::type_identity<BlockQ5_K>{});
    case DType::kQ6_K: return visitor(std::type_identity<BlockQ6_K>{});
    case DType::kIQ4_NL: return visitor(std::type_identity<BlockIQ4_NL>{});
    case DType::kIQ4_XS: return visitor(std::type_identity<BlockIQ4_XS>{});
    case DType::kIQ3_S: return visitor(std::type_identity<BlockIQ3_S>{});
    default: std::abort();
  }
  // clang-format on
}

}  // namespace stoker
