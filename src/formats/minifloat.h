#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "formats/half.h"

// Floats of eight and four bits, as their bit patterns. Usable from CUDA device code.
namespace stoker {

constexpr float kLargestE4M3 = 448;

// The "fn" kind, which has no infinities. Its bits are those of a half that is 256 times smaller.
constexpr float e4m3_to_float(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return half_to_float(0x7e00);  // NaN.
  return 256 * half_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

// Rounds to the nearest value, ties to even. What is too large, NaN too, becomes the largest. It has no
// branches, so that loops over it can use vectors.
constexpr uint8_t float_to_e4m3(float value) {
  const auto bits = std::bit_cast<int32_t>(value);
  const int32_t magnitude = std::min(bits & INT32_MAX, std::bit_cast<int32_t>(kLargestE4M3));
  // Floats near 2^14 are as far apart as the subnormal numbers here, so the addition does the rounding.
  const int32_t subnormal = std::bit_cast<int32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) & 15;
  const int32_t normal = (magnitude + 0x7ffff + (magnitude >> 20 & 1) - ((127 - 7) << 23)) >> 20;
  const int32_t is_subnormal = -static_cast<int32_t>(magnitude < std::bit_cast<int32_t>(0x1p-6F));
  return (bits >> 24 & 0x80) | (subnormal & is_subnormal) | (normal & ~is_subnormal);
}

// A power of two.
constexpr float e8m0_to_float(uint8_t bits) {
  return bits == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{bits} << 23);
}

// Twice the value of an E2M1 number, which makes it an integer from -12 to 12.
constexpr int doubled_e2m1(int bits) {
  const int magnitude = static_cast<int>(0xc8643210U >> 4 * (bits & 7) & 15);
  return (bits & 8) != 0 ? -magnitude : magnitude;
}

}  // namespace stoker
