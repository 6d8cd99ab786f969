#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "formats/block_traits.h"
#include "formats/minifloat.h"

// The blocks whose scales are not halves: GGUF's two of FP4, byte for byte, and those of Stoker's own, into
// which the other schemes of safetensors are assembled. Usable from CUDA device code.
namespace stoker {

// Levels are twice the codes' values, so scales are half of what the file says.
struct BlockMXFP4 : BlockTraits<32, 32, 4, 0> {
  static constexpr bool kLookup = true;
  uint8_t scale_e8m0;
  uint8_t codes[16];

  static constexpr int level(int code) { return doubled_e2m1(code); }
  constexpr int code(int i) const { return packed_field<4, 16>(codes, i); }
  constexpr float float_scale(int /*group*/) const {
    return scale_e8m0 == 0 ? 0x1p-128F : e8m0_to_float(scale_e8m0 - 1);
  }
};

struct BlockNVFP4 : BlockTraits<64, 16, 4, 0> {
  static constexpr bool kLookup = true;
  uint8_t scales_e4m3[4];
  uint8_t codes[32];

  static constexpr int level(int code) { return doubled_e2m1(code); }
  constexpr int code(int i) const { return packed_field<4, 8>(codes, i); }

  // GGML ignores a scale's sign, and reads NaN as 0.
  constexpr uint8_t scale_bits(int group) const {
    return (scales_e4m3[group] & 0x7f) == 0x7f ? 0 : scales_e4m3[group] & 0x7f;
  }
  constexpr float float_scale(int group) const { return e4m3_to_float(scale_bits(group)) / 2; }
};

// scale * (code - zero). The zero point takes the place of the scale's lowest bits, which F16 and BF16 do not
// have. A group of the file is one or more blocks.
template <int Bits, int Length>
struct IntegerBlock : BlockTraits<Length, Length, Bits, 0> {
  static constexpr bool kHasMin = true;
  static constexpr uint32_t kZeroMask = (1 << Bits) - 1;
  uint32_t scale_and_zero;
  uint8_t codes[Length * Bits / 8];

  static constexpr uint32_t join(float scale, uint32_t zero) {
    return ((std::bit_cast<uint32_t>(scale) + kZeroMask / 2) & ~kZeroMask) | (zero & kZeroMask);
  }
  constexpr int code(int i) const { return packed_field<Bits, 16>(codes, i); }
  constexpr float float_scale(int /*group*/) const {
    return std::bit_cast<float>(scale_and_zero & ~kZeroMask);
  }
  constexpr int zero() const { return static_cast<int>(scale_and_zero & kZeroMask); }
};

using BlockInt4G32 = IntegerBlock<4, 32>;
using BlockInt4G128 = IntegerBlock<4, 128>;
using BlockInt8G32 = IntegerBlock<8, 32>;
using BlockInt8G128 = IntegerBlock<8, 128>;

// E4M3 numbers with their scale beside them, whatever its granularity in the file. Levels are floats.
template <int Length>
struct Fp8Block : BlockTraits<Length, Length, 8, 0> {
  float scale_float;
  uint8_t codes[Length];

  static constexpr float level(int code) { return e4m3_to_float(code); }
  constexpr int code(int i) const { return codes[i]; }
  constexpr float float_scale(int /*group*/) const { return scale_float; }
};

template <typename Block>
concept IsFp8Block = std::is_same_v<Block, Fp8Block<Block::kLength>>;

using BlockF8G32 = Fp8Block<32>;
using BlockF8G64 = Fp8Block<64>;

}  // namespace stoker
