#pragma once

#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "formats/block_traits.h"
#include "formats/codebooks.h"
#include "formats/dtype.h"
#include "formats/grid_blocks.h"
#include "formats/scaled_blocks.h"

// GGUF's blocks of plain codes, byte for byte, and the way from a DType to any block. Usable from CUDA device
// code.
namespace stoker {

struct BlockQ1_0 : BlockTraits<128, 128, 1, 0> {
  static constexpr bool kLookup = true;
  uint16_t scale_half;
  uint8_t codes[16];

  static constexpr int level(int code) { return 2 * code - 1; }
  constexpr int code(int i) const { return packed_field<1, 1>(codes, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
};

struct BlockQ2_0 : BlockTraits<64, 64, 2, 1> {
  uint16_t scale_half;
  uint8_t codes[16];

  constexpr int code(int i) const { return packed_field<2, 1>(codes, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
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

  static constexpr int level(int code) { return iq4_level(code); }
  constexpr int code(int i) const { return packed_field<4, 16>(codes, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
};

struct BlockIQ4_XS : BlockTraits<256, 32, 4, 0> {
  static constexpr bool kLookup = true;
  uint16_t scale_half;
  uint8_t scales_high[2];
  uint8_t scales_low[4];
  uint8_t codes[128];

  static constexpr int level(int code) { return iq4_level(code); }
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
  return Block::level(code);
}

// Returns visitor(std::type_identity<BlockX>{}). The blocks of `type` are longer than one number.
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
    case DType::kQ1_0: return visitor(std::type_identity<BlockQ1_0>{});
    case DType::kQ2_0: return visitor(std::type_identity<BlockQ2_0>{});
    case DType::kIQ1_S: return visitor(std::type_identity<BlockIQ1_S>{});
    case DType::kIQ1_M: return visitor(std::type_identity<BlockIQ1_M>{});
    case DType::kIQ2_XXS: return visitor(std::type_identity<BlockIQ2_XXS>{});
    case DType::kIQ2_XS: return visitor(std::type_identity<BlockIQ2_XS>{});
    case DType::kIQ2_S: return visitor(std::type_identity<BlockIQ2_S>{});
    case DType::kIQ3_XXS: return visitor(std::type_identity<BlockIQ3_XXS>{});
    case DType::kMXFP4: return visitor(std::type_identity<BlockMXFP4>{});
    case DType::kNVFP4: return visitor(std::type_identity<BlockNVFP4>{});
    case DType::kInt4G32: return visitor(std::type_identity<BlockInt4G32>{});
    case DType::kInt4G128: return visitor(std::type_identity<BlockInt4G128>{});
    case DType::kInt8G32: return visitor(std::type_identity<BlockInt8G32>{});
    case DType::kInt8G128: return visitor(std::type_identity<BlockInt8G128>{});
    case DType::kF8G32: return visitor(std::type_identity<BlockF8G32>{});
    case DType::kF8G64: return visitor(std::type_identity<BlockF8G64>{});
    default: std::abort();
  }
  // clang-format on
}

}  // namespace stoker
