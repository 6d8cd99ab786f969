#pragma once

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
