#pragma once

#include "device/cpu/kernels/simd.h"

// GCC would leave these as calls, even within a function that it is told to flatten.
#define STOKER_INLINE_LAMBDA __attribute__((always_inline))

// Vectors of bytes, seen as pieces of 16: no shuffle here crosses from one piece into another.
namespace stoker::cpu::STOKER_ISA::stored {

constexpr int kBytes = sizeof(Words);
constexpr uint32_t kEachByte = 0x01010101;

using Bytes [[gnu::vector_size(kBytes)]] = int8_t;
using Shorts [[gnu::vector_size(kBytes)]] = int16_t;
using Piece [[gnu::vector_size(16)]] = uint32_t;

template <typename Function>
STOKER_INLINE constexpr Words make_words(const Function& word_of_lane) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Words{static_cast<uint32_t>(word_of_lane(Lane))...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Calls body.operator()<First>() with the index of each vector's first byte, out of `Length` bytes.
template <int Length, typename Body>
STOKER_INLINE void for_byte_vectors(const Body& body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) STOKER_INLINE_LAMBDA {
    (body.template operator()<Index * kBytes>(), ...);
  }(std::make_integer_sequence<int, Length / kBytes>{});
}

#ifdef __AVX2__

template <int First, int Second>
STOKER_INLINE __m256i load_two_pieces(const uint8_t* base) {
  const auto first = load<__m128i>(base + First);
  if constexpr (Second == First + 16) return load<__m256i>(base + First);
  if constexpr (Second == First) return _mm256_broadcastsi128_si256(first);
  return _mm256_set_m128i(load<__m128i>(base + Second), first);
}

#endif

// The branch for any processor, which comes last, describes these functions.
#if defined(__AVX512F__)

template <int A, int B, int C, int D>
STOKER_INLINE Words load_pieces(const uint8_t* base) {
  if constexpr (B == A + 16 && C == B + 16 && D == C + 16) return load<Words>(base + A);
  const __m256i low = load_two_pieces<A, B>(base);
  if constexpr (C == A && D == B) return Words(_mm512_broadcast_i64x4(low));
  const __m256i high = load_two_pieces<C, D>(base);
  return Words(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}

STOKER_INLINE Words repeat(Piece piece) { return Words(_mm512_broadcast_i32x4(__m128i(piece))); }

STOKER_INLINE Words shuffle(Words tables, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(tables), __m512i(indices)));
}

template <bool Signed>
STOKER_INLINE Shorts multiply_bytes(Words weights, Words activations) {
  const auto w = __m512i(weights);
  const auto a = __m512i(activations);
  if constexpr (!Signed) return Shorts(_mm512_maddubs_epi16(w, a));
  return Shorts(_mm512_maddubs_epi16(_mm512_abs_epi8(w),
                                     _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), __m512i{}, a)));
}

STOKER_INLINE Ints add_products(Ints total, Shorts a, Shorts b) {
#ifdef __AVX512VNNI__
  return Ints(_mm512_dpwssd_epi32(__m512i(total), __m512i(a), __m512i(b)));
#else
  return total + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#endif
}

#elif defined(__AVX2__)

template <int A, int B, int, int>
STOKER_INLINE Words load_pieces(const uint8_t* base) {
  return Words(load_two_pieces<A, B>(base));
}

STOKER_INLINE Words repeat(Piece piece) { return Words(_mm256_broadcastsi128_si256(__m128i(piece))); }

STOKER_INLINE Words shuffle(Words tables, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(tables), __m256i(indices)));
}

template <bool Signed>
STOKER_INLINE Shorts multiply_bytes(Words weights, Words activations) {
  const auto w = __m256i(weights);
  const auto a = __m256i(activations);
  if constexpr (!Signed) return Shorts(_mm256_maddubs_epi16(w, a));
  return Shorts(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w)));
}

STOKER_INLINE Ints add_products(Ints total, Shorts a, Shorts b) {
  Ints sum = total + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm(""
      : "+x"(sum));  // Keeps the compiler from putting off the additions, for which it lacks the registers.
  return sum;
}

#else

// The pieces that start at these offsets, as many as a vector holds.
template <int A, int, int, int>
STOKER_INLINE Words load_pieces(const uint8_t* base) {
  return load<Words>(base + A);
}

STOKER_INLINE Words repeat(Piece piece) { return piece; }

// Replaces each index by that byte of its own piece of `tables`, or by 0 if it is negative.
STOKER_INLINE Words shuffle(Words tables, Words indices) {
  const auto table = Bytes(tables);
  auto bytes = Bytes(indices);
  STOKER_UNROLL for (int i = 0; i < kBytes; ++i) bytes[i] = bytes[i] < 0 ? 0 : table[bytes[i]];
  return Words(bytes);
}

// The sums of two neighbouring products. Activations are in [-127, 127], and unsigned weights below 128.
template <bool Signed>
STOKER_INLINE Shorts multiply_bytes(Words weights, Words activations) {
  const auto even = [](Words bytes) { return Shorts(bytes) << 8 >> 8; };
  const auto odd = [](Words bytes) { return Shorts(bytes) >> 8; };
  return even(weights) * even(activations) + odd(weights) * odd(activations);
}

// Adds two neighbouring products to each lane.
STOKER_INLINE Ints add_products(Ints total, Shorts a, Shorts b) {
  return total + (Ints(a) << 16 >> 16) * (Ints(b) << 16 >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

#endif

}  // namespace stoker::cpu::STOKER_ISA::stored
