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

template <int Bits>
struct ByteDot {
  static constexpr bool kSigned = Bits == 8;  // Two products with unsigned bytes would overflow 16 bits.
  static constexpr int kLongestRun = Bits == 8 ? 1 : 128 >> Bits;

  STOKER_INLINE static Ints start(Ints /*total*/) { return Ints{}; }

  STOKER_INLINE static Ints add(Ints run, Words weights, Ints activations) {
    const auto w = __m256i(weights);
    const auto a = __m256i(activations);
    if (kSigned) return Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w)));
    return pinned(_mm256_add_epi16(__m256i(run), _mm256_maddubs_epi16(w, a)));
  }

  STOKER_INLINE static Ints finish(Ints total, Ints run) {
    return pinned(_mm256_add_epi32(__m256i(total), _mm256_madd_epi16(__m256i(run), _mm256_set1_epi16(1))));
  }

 private:
  // Keeps the compiler from putting off the additions, for which it lacks the registers.
  STOKER_INLINE static Ints pinned(__m256i sum) {
    asm volatile("" : "+x"(sum));
    return Ints(sum);
  }
};

}  // namespace stoker::cpu::STOKER_ISA
