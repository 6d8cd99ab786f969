#pragma once

#include <cstdint>

#include "formats/half.h"

// Part of simd.h, for any processor: compilers turn this into SSE2 or NEON. The comments hold for the other
// instruction sets too.
namespace stoker::cpu::STOKER_ISA {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;

using Floats [[gnu::vector_size(16)]] = float;
using Ints [[gnu::vector_size(16)]] = int32_t;
using Words [[gnu::vector_size(16)]] = uint32_t;
using Halves [[gnu::vector_size(8)]] = uint16_t;
using Shorts [[gnu::vector_size(16)]] = int16_t;

STOKER_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

STOKER_INLINE Floats from_halves(Halves halves) {
  const auto bits = __builtin_convertvector(halves, Ints);
  const Ints magnitude = bits & 0x7fff;
  const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
  const Ints finite =
      magnitude < 0x0400 ? Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24F) : normal;
  return Floats((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | Ints(Words(bits & 0x8000) << 16));
}

STOKER_INLINE Halves to_halves(Floats x) {
  return Halves{float_to_half(x[0]), float_to_half(x[1]), float_to_half(x[2]), float_to_half(x[3])};
}

STOKER_INLINE Ints load_bytes(const int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

// Each lane is in [-128, 127].
STOKER_INLINE void store_bytes(int8_t* to, Ints ints) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(ints[lane]);
}

// Replaces each byte, which is below 16, by its entry in `table`.
STOKER_INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
  using Bytes [[gnu::vector_size(16)]] = uint8_t;
  auto bytes = Bytes(indices);
  STOKER_UNROLL for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
}

// Each 16-bit lane gets the sum of its two products of bytes, which must fit. Activations are signed.
STOKER_INLINE Shorts signed_byte_pairs(Words weights, Ints activations) {
  const auto even = [](auto bytes) { return Shorts(bytes) << 8 >> 8; };
  const auto odd = [](auto bytes) { return Shorts(bytes) >> 8; };
  return even(weights) * even(activations) + odd(weights) * odd(activations);
}

// The same for weights from 0 to 127.
STOKER_INLINE Shorts byte_pairs(Words weights, Ints activations) {
  return signed_byte_pairs(weights, activations);
}

STOKER_INLINE Ints add_pairs(Shorts pairs) { return (Ints(pairs) << 16 >> 16) + (Ints(pairs) >> 16); }

// Keeps the compiler from putting off an addition, for whose terms it would lack the registers.
STOKER_INLINE Ints pinned(Ints sum) { return sum; }

}  // namespace stoker::cpu::STOKER_ISA
