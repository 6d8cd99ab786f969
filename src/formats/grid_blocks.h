#pragma once

#include <cstdint>

#include "formats/block_traits.h"
#include "formats/codebooks.h"

// GGUF's blocks of one to three bits a weight, byte for byte. Each kPointLength numbers are one of the
// kPoints points of a fixed grid, and point(n) tells which, for the block's nth. An octet is eight numbers.
//
// Their codes, which are levels plus kZero, have more bits than the file spends. So a repacker keeps the
// points, and a kernel looks them up. Usable from CUDA device code.
namespace stoker {

template <int Group, int Bits, int PointLength, int Points>
struct GridTraits : BlockTraits<256, Group, Bits, 1 << (Bits - 1)> {
  static constexpr bool kGrid = true;
  static constexpr int kPointLength = PointLength;
  static constexpr int kPoints = Points;
  static constexpr float kUnit = PointLength == 8 ? 0.125F : 0.25F;
};

// Seven sign bits are stored, and the eighth makes the number of negative ones even.
constexpr int with_eighth_sign(int seven) { return seven | (0x6996 >> ((seven ^ seven >> 4) & 15) & 1) << 7; }

// For the IQ2 and IQ3 types, whose points hold magnitudes. A set bit of signs(octet) makes a number negative.
template <typename Block>
constexpr int signed_grid_code(const Block& block, int i) {
  const int magnitude = Block::coordinate(block.point(i / Block::kPointLength), i % Block::kPointLength);
  return Block::kZero + ((block.signs(i / 8) >> i % 8 & 1) != 0 ? -magnitude : magnitude);
}

// For the IQ1 types, whose points hold -8, 0 or 8. All numbers of an octet are then 1 higher, or 1 lower.
template <typename Block>
constexpr int shifted_grid_code(const Block& block, int i) {
  return Block::kZero + Block::coordinate(block.point(i / 8), i % 8) + (block.is_lowered(i / 8) ? -1 : 1);
}

// The seven stored signs of each of four octets, and a scale of four bits.
struct SignsAndScale {
  uint16_t halves[2];

  constexpr uint32_t word() const { return halves[0] | uint32_t{halves[1]} << 16; }
  constexpr int signs(int octet) const {
    return with_eighth_sign(static_cast<int>(word() >> 7 * octet & 127));
  }
  constexpr int scale() const { return 2 * (halves[1] >> 12) + 1; }
};

struct BlockIQ3_XXS : GridTraits<32, 7, 4, 256> {
  uint16_t scale_half;
  uint8_t points[64];
  SignsAndScale groups[8];

  static constexpr int coordinate(int point, int i) { return iq3_xxs_magnitude(iq3_xxs_digit(point, i)); }
  constexpr int point(int n) const { return points[n]; }
  constexpr int signs(int octet) const { return groups[octet / 4].signs(octet % 4); }
  constexpr int code(int i) const { return signed_grid_code(*this, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr int scale(int group) const { return groups[group].scale(); }
};

struct BlockIQ2_XXS : GridTraits<32, 7, 8, 256> {
  uint16_t scale_half;
  struct {
    uint8_t points[4];
    SignsAndScale rest;
  } groups[8];

  static constexpr int digits(int point) { return iq2_xxs_digits(point); }
  static constexpr int coordinate(int point, int i) { return iq2_magnitude(digits(point) >> 2 * i & 3); }
  constexpr int point(int n) const { return groups[n / 4].points[n % 4]; }
  constexpr int signs(int octet) const { return groups[octet / 4].rest.signs(octet % 4); }
  constexpr int code(int i) const { return signed_grid_code(*this, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr int scale(int group) const { return groups[group].rest.scale(); }
};

struct BlockIQ2_XS : GridTraits<16, 7, 8, 512> {
  uint16_t scale_half;
  uint16_t points_and_signs[32];
  uint8_t scales[8];

  static constexpr int digits(int point) { return iq2_xs_digits(point); }
  static constexpr int coordinate(int point, int i) { return iq2_magnitude(digits(point) >> 2 * i & 3); }
  constexpr int point(int n) const { return points_and_signs[n] & 511; }
  constexpr int signs(int octet) const { return with_eighth_sign(points_and_signs[octet] >> 9); }
  constexpr int code(int i) const { return signed_grid_code(*this, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr int scale(int group) const { return 2 * packed_field<4, 1>(scales, group) + 1; }
};

struct BlockIQ2_S : GridTraits<16, 7, 8, 1024> {
  uint16_t scale_half;
  uint8_t points_low[32];
  uint8_t sign_bytes[32];
  uint8_t points_high[8];
  uint8_t scales[8];

  static constexpr int digits(int point) { return iq2_s_digits(point); }
  static constexpr int coordinate(int point, int i) { return iq2_magnitude(digits(point) >> 2 * i & 3); }
  constexpr int point(int n) const { return points_low[n] | packed_field<2, 1>(points_high, n) << 8; }
  constexpr int signs(int octet) const { return sign_bytes[octet]; }
  constexpr int code(int i) const { return signed_grid_code(*this, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr int scale(int group) const { return 2 * packed_field<4, 1>(scales, group) + 1; }
};

struct BlockIQ1_S : GridTraits<32, 5, 8, 2048> {
  uint16_t scale_half;
  uint8_t points_low[32];
  uint16_t groups[8];  // Three high bits of each of four points, three of the scale, and one for the shift.

  static constexpr int digits(int point) { return iq1_digits(point); }
  static constexpr int coordinate(int point, int i) { return 8 * (digits(point) >> 2 * i & 3) - 8; }
  constexpr int point(int n) const { return points_low[n] | (groups[n / 4] >> n % 4 * 3 & 7) << 8; }
  constexpr bool is_lowered(int octet) const { return groups[octet / 4] >> 15 != 0; }
  constexpr int code(int i) const { return shifted_grid_code(*this, i); }
  constexpr uint16_t super_scale() const { return scale_half; }
  constexpr int scale(int group) const { return 2 * (groups[group] >> 12 & 7) + 1; }
};

struct BlockIQ1_M : GridTraits<16, 5, 8, 2048> {
  uint8_t points_low[32];
  uint8_t nibbles[16];  // Three high bits of a point, and one for the shift.
  uint16_t scales[4];   // Four scales of three bits, and a quarter of the block's half.

  static constexpr int digits(int point) { return iq1_digits(point); }
  static constexpr int coordinate(int point, int i) { return 8 * (digits(point) >> 2 * i & 3) - 8; }
  constexpr int point(int n) const { return points_low[n] | (packed_field<4, 1>(nibbles, n) & 7) << 8; }
  constexpr bool is_lowered(int octet) const { return packed_field<4, 1>(nibbles, octet) >= 8; }
  constexpr int code(int i) const { return shifted_grid_code(*this, i); }
  constexpr uint16_t super_scale() const {
    return scales[0] >> 12 | (scales[1] >> 8 & 0xf0) | (scales[2] >> 4 & 0xf00) | (scales[3] & 0xf000);
  }
  constexpr int scale(int group) const { return 2 * (scales[group / 4] >> group % 4 * 3 & 7) + 1; }
};

}  // namespace stoker
