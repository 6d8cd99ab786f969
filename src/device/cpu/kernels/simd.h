#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

// Vectors as wide as this translation unit's instruction set allows. Arithmetic, comparisons and `?:` come
// from the compiler's vector extensions; the headers below supply the little that those cannot express.
//
// All code in this folder must end up in the namespace STOKER_ISA, or be inlined into it: the linker would
// share any other inline function with callers that lack the instructions. A test checks this.

#define STOKER_INLINE [[gnu::always_inline]] inline
#ifndef STOKER_UNROLL
#define STOKER_UNROLL _Pragma("GCC unroll 32")
#endif

#if defined(__AVX512F__)
#include "device/cpu/kernels/simd_avx512.h"
#elif defined(__AVX2__)
#include "device/cpu/kernels/simd_avx2.h"
#else
#include "device/cpu/kernels/simd_portable.h"
#endif

namespace stoker::cpu::STOKER_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename Vector = Floats>
STOKER_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <typename Vector>
STOKER_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof(vector));
}

// The first `count` lanes; the rest are zero.
template <typename Vector = Floats, typename Number>
STOKER_INLINE Vector load(const Number* from, int count) {
  if (count >= kLanes) return load<Vector>(from);
  Vector vector{};
  std::memcpy(&vector, from, count * sizeof(Number));
  return vector;
}

template <typename Vector, typename Number>
STOKER_INLINE void store(Number* to, Vector vector, int count) {
  if (count >= kLanes) return store(to, vector);
  Number lanes[kLanes];
  store(lanes, vector);
  std::memcpy(to, lanes, count * sizeof(Number));
}

// Calls body(index, lanes) for the vectors that cover `count` numbers. Only the last has fewer than kLanes.
template <typename Body>
STOKER_INLINE void for_vectors(int count, const Body& body) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, count - index);
}

STOKER_INLINE Floats splat(float value) { return value - Floats{}; }
STOKER_INLINE Ints splat(int32_t value) { return value + Ints{}; }
STOKER_INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
STOKER_INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
STOKER_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }  // b if either is NaN.
STOKER_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

STOKER_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

template <typename Vector, typename Combine>
STOKER_INLINE auto reduce(Vector vector, const Combine& combine) {
  constexpr size_t kHalf = sizeof(vector) / sizeof(vector[0]) / 2;
  if constexpr (kHalf == 1) {
    return combine(vector[0], vector[1]);
  } else {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return reduce(combine(__builtin_shufflevector(vector, vector, I...),
                            __builtin_shufflevector(vector, vector, (I + kHalf)...)),
                    combine);
    }(std::make_index_sequence<kHalf>{});
  }
}

template <typename Vector>
STOKER_INLINE auto sum_of_lanes(Vector vector) {
  return reduce(vector, [](auto a, auto b) { return a + b; });
}

STOKER_INLINE float largest_lane(Floats vector) {
  return reduce(vector, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding this rounds a float below 2^22 to an integer, which is then found in the low bits.
constexpr float kRounder = 0x1.8p23F;

STOKER_INLINE Ints round_to_ints(Floats x) { return Ints(x + kRounder) - Ints(splat(kRounder)); }

// Within 3e-7 of e^x. Exactly 0 below -60, which keeps slow subnormal numbers out of later products.
STOKER_INLINE Floats exp(Floats x) {
  constexpr float kLeast = -60;
  constexpr float kMost = 88;
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2High = 0.693359375F;
  constexpr float kLn2Low = -2.12194440e-4F;
  const Floats bounded = min(splat(kMost), x);
  const Floats shifted = fma(bounded, splat(kLog2E), splat(kRounder));
  const Floats power = shifted - kRounder;
  const Floats rest = fma(power, splat(-kLn2Low), fma(power, splat(-kLn2High), bounded));
  Floats series = splat(1.0F / 720);
  STOKER_UNROLL for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series =
      fma(series, rest, splat(term));
  return x < kLeast ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

STOKER_INLINE Floats from_bf16(Halves halves) { return Floats(__builtin_convertvector(halves, Words) << 16); }

// Dot products of the four weights in each lane with four signed activations in [-127, 127]. Weights are
// unsigned and have `Bits` bits, or are signed bytes if kSigned. A run is `start`, up to kLongestRun calls
// of `add`, and `finish`; in between, sums may be held in 16 bits.
template <int Bits>
struct ByteDot {
#ifdef __AVX512VNNI__
  static constexpr bool kSigned = false;
  static constexpr bool kHasShortSums = false;
  static constexpr int kLongestRun = 8;

  STOKER_INLINE static Ints start(Ints total) { return total; }

  // With the intrinsic, GCC copies the sum to another register and back around each instruction.
  STOKER_INLINE static Ints add(Ints run, Words weights, Ints activations) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(run) : "v"(weights), "v"(activations));
    return run;
  }

  STOKER_INLINE static Ints finish(Ints /*total*/, Ints run) { return run; }
#else
  static constexpr bool kSigned = Bits == 8;  // Two products with unsigned bytes would overflow 16 bits.
  static constexpr bool kHasShortSums = true;
  static constexpr int kLongestRun = Bits == 8 ? 1 : 128 >> Bits;

  STOKER_INLINE static Ints start(Ints /*total*/) { return Ints{}; }

  STOKER_INLINE static Ints add(Ints run, Words weights, Ints activations) {
    if (kSigned) return Ints(signed_byte_pairs(weights, activations));
    using Wrapping [[gnu::vector_size(sizeof(Shorts))]] = uint16_t;
    return pinned(Ints(Wrapping(run) + Wrapping(byte_pairs(weights, activations))));
  }

  STOKER_INLINE static Ints finish(Ints total, Ints run) { return pinned(total + add_pairs(Shorts(run))); }
#endif
};

}  // namespace stoker::cpu::STOKER_ISA
