#pragma once

#include <cstdint>

// GCC 12 warns about the deliberately undefined vectors in its own header (GCC bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

// Part of simd.h. simd_portable.h describes these functions.
namespace stoker::cpu::STOKER_ISA {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;

using Floats [[gnu::vector_size(64)]] = float;
using Ints [[gnu::vector_size(64)]] = int32_t;
using Words [[gnu::vector_size(64)]] = uint32_t;
using Halves [[gnu::vector_size(32)]] = uint16_t;
using Shorts [[gnu::vector_size(64)]] = int16_t;

STOKER_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
STOKER_INLINE Floats from_halves(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }
STOKER_INLINE Halves to_halves(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

STOKER_INLINE Ints load_bytes(const int8_t* from) {
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

STOKER_INLINE void store_bytes(int8_t* to, Ints ints) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(ints)));
}

STOKER_INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), __m512i(indices)));
}

STOKER_INLINE Shorts byte_pairs(Words weights, Ints activations) {
  return Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(activations)));
}

STOKER_INLINE Shorts signed_byte_pairs(Words weights, Ints activations) {
  const auto w = __m512i(weights);
  const auto a = __m512i(activations);
  return byte_pairs(Words(_mm512_abs_epi8(w)),
                    Ints(_mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), __m512i{}, a)));
}

STOKER_INLINE Ints add_pairs(Shorts pairs) {
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}

STOKER_INLINE Ints pinned(Ints sum) {
  asm volatile("" : "+v"(sum));
  return sum;
}

}  // namespace stoker::cpu::STOKER_ISA
