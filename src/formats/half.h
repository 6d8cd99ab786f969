#pragma once

#include <bit>
#include <cstdint>

// 16-bit floats as their bit patterns. Narrowing rounds to the nearest value, ties to even.
// Usable from CUDA device code.
namespace stoker {

constexpr float half_to_float(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7fffU;
  if (magnitude < 0x0400) {  // Zero or subnormal.
    return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
  }
  const uint32_t exponent_shift = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  return std::bit_cast<float>(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

constexpr uint16_t float_to_half(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;   // NaN.
  if (magnitude >= 0x47800000) return sign | 0x7c00;  // 65,536 and above.
  if (magnitude < 0x38800000) {
    // Floats near 0.5 are as far apart as subnormal halves, so the addition does the rounding.
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff);
  }
  const uint32_t rounded = magnitude + 0xfff + ((magnitude >> 13) & 1);
  return sign | ((rounded - ((127 - 15) << 23)) >> 13);
}

constexpr float bf16_to_float(uint16_t bf16) { return std::bit_cast<float>(uint32_t{bf16} << 16); }

constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return (bits >> 16) | 0x40;  // NaN.
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

}  // namespace stoker
