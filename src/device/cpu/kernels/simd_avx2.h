#pragma once

#include <cstdint>

#include <immintrin.h>

// Part of simd.h. simd_portable.h describes these functions.
namespace stoker::cpu::STOKER_ISA {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;

using Floats [[gnu::vector_size(32)]] = float;
using Ints [[gnu::vector_size(32)]] = int32_t;
using Words [[gnu::vector_size(32)]] = uint32_t;
using Halves [[gnu::vector_size(16)]] = uint16_t;
using Shorts [[gnu::vector_size(32)]] = int16_t;

STOKER_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
STOKER_INLINE Floats from_halves(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
STOKER_INLINE Halves to_halves(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

STOKER_INLINE Ints load_bytes(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

STOKER_INLINE void store_bytes(int8_t* to, Ints ints) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(ints)), _mm256_extracti128_si256(__m256i(ints), 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}

STOKER_INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(indices)));
}

STOKER_INLINE Shorts byte_pairs(Words weights, Ints activations) {
  return Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(activations)));
}

STOKER_INLINE Shorts signed_byte_pairs(Words weights, Ints activations) {
  const auto w = __m256i(weights);
  return byte_pairs(Words(_mm256_abs_epi8(w)), Ints(_mm256_sign_epi8(__m256i(activations), w)));
}

STOKER_INLINE Ints add_pairs(Shorts pairs, Shorts factors = 1 + Shorts{}) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), __m256i(factors)));
}

// Two bytes of each word, as two 16-bit numbers.
STOKER_INLINE Shorts widen_bytes(Words words, int low, int high) {
  const Words indices = Words{0, 4, 8, 12, 0, 4, 8, 12} * 0x10001 + (low | high << 16) + 0x80008000;
  return Shorts(_mm256_shuffle_epi8(__m256i(words), __m256i(indices)));
}

STOKER_INLINE Ints pinned(Ints sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}

}  // namespace stoker::cpu::STOKER_ISA
