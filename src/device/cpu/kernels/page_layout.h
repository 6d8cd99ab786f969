#pragma once

#include <algorithm>
#include <cmath>

#include "device/cpu/kernels.h"
#include "device/cpu/kernels/simd.h"
#include "device/operations.h"
#include "formats/half.h"

// Within a page each head has its values, [token][dimension], and then its keys, [dimension][token]. So
// scores and outputs both come from broadcasts times whole vectors. A vector that runs over the end of the
// last token's values stays inside the page.
namespace stoker::cpu::STOKER_ISA {

// One head's share of one page. If it is quantised, the scales follow: the values' and then the keys', in the
// same orders. In Q4, a byte of a value has two dimensions that are half a group apart, and so has a byte of
// a key.
template <KvType Type>
class HeadPage {
 public:
  static constexpr bool kScaled = Type != KvType::kHalf;
  static constexpr int kPerNumber = Type == KvType::kQ4 ? 2 : 1;  // Dimensions.
  using Number = std::conditional_t<kScaled, int8_t, uint16_t>;

  HeadPage() = default;
  HeadPage(const KvPages& pages, PageId page, int kv_head, int head_dim)
      : numbers_(reinterpret_cast<Number*>(pages.data + page * pages.page_stride +
                                           kv_head * kv_page_bytes(1, head_dim, Type))),
        dim_(head_dim) {}

  // A dimension of the keys of kLanes tokens.
  Floats keys(int token, int dimension, Floats scales) const {
    return widen(key_numbers() + place_of(dimension) * kPageTokens + token, dimension, scales);
  }

  Floats key_scales(int token, int group) const {
    if constexpr (kScaled) return from_halves(load<Halves>(key_scale(token, group)));
    return Floats{};
  }

  // kLanes dimensions of a token's value.
  Floats value(int token, ptrdiff_t dimension, int group) const {
    Floats scale{};
    if constexpr (kScaled) scale = from_halves(Halves{} + *value_scale(token, group));
    return widen(value_numbers(token) + place_of(dimension), dimension, scale);
  }

  // `index` counts dimensions in the order of memory.
  void prefetch_values(ptrdiff_t index) const { __builtin_prefetch(numbers_ + index / kPerNumber, 0, 2); }
  void prefetch_keys(ptrdiff_t index) const { __builtin_prefetch(key_numbers() + index / kPerNumber, 0, 2); }

  void prefetch_scales() const {
    for (size_t at = 0; kScaled && at < kv_page_bytes(1, dim_, Type) - 2 * kPageTokens * row_length();
         at += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const char*>(value_scale(0, 0)) + at, 0, 2);
    }
  }

  void store_key(int token, const float* key) const {
    narrow(key, key_numbers() + token, kPageTokens, kScaled ? key_scale(token, 0) : nullptr);
  }

  void store_value(int token, const float* value) const {
    narrow(value, value_numbers(token), 1, kScaled ? value_scale(token, 0) : nullptr);
  }

  // Copies tokens as they are stored.
  void copy_tokens(int token, const HeadPage& from, int first, int count) const {
    std::memcpy(value_numbers(token), from.value_numbers(first), sizeof(Number) * count * row_length());
    for (int i = 0; i < row_length() * kPageTokens; i += kPageTokens) {
      STOKER_UNROLL for (int j = 0; j < count; ++j) key_numbers()[i + token + j] =
          from.key_numbers()[i + first + j];
    }
    for (int group = 0; kScaled && group < dim_ / kKvGroup; ++group) {
      for (int j = 0; j < count; ++j) {
        *value_scale(token + j, group) = *from.value_scale(first + j, group);
        *key_scale(token + j, group) = *from.key_scale(first + j, group);
      }
    }
  }

 private:
  static constexpr size_t kHalfGroup = kKvGroup / 2;

  // Of the number that holds a dimension, within a key or a value.
  static size_t place_of(size_t dimension) {
    return kPerNumber == 1 ? dimension : dimension / kKvGroup * kHalfGroup + dimension % kHalfGroup;
  }

  int row_length() const { return dim_ / kPerNumber; }
  Number* value_numbers(int token) const { return numbers_ + ptrdiff_t{token} * row_length(); }
  Number* key_numbers() const { return value_numbers(kPageTokens); }

  uint16_t* value_scale(int token, int group) const {
    return reinterpret_cast<uint16_t*>(value_numbers(2 * kPageTokens)) + token * (dim_ / kKvGroup) + group;
  }

  uint16_t* key_scale(int token, int group) const {
    return value_scale(kPageTokens, 0) + group * kPageTokens + token;
  }

  static Floats widen(const Number* numbers, size_t dimension, Floats scales) {
    if constexpr (Type == KvType::kQ4) {
      return to_floats(load_bytes(numbers) << (dimension % kKvGroup < kHalfGroup ? 28 : 24) >> 28) * scales;
    } else if constexpr (kScaled) {
      return to_floats(load_bytes(numbers)) * scales;
    } else {
      return from_halves(load<Halves>(numbers));
    }
  }

  // An infinite value would spoil even the tokens that give it no weight.
  static Floats finite_in_half(Floats x) {
    constexpr float kLargestHalf = 65504;
    return min(splat(kLargestHalf), max(splat(-kLargestHalf), x));
  }

  // Stores one head of one token, with `stride` between its numbers and between its scales.
  void narrow(const float* head, Number* numbers, int stride, uint16_t* scales) const {
    if constexpr (Type == KvType::kQ4) {
      for (int i = 0; i < dim_; i += kKvGroup)
        narrow_to_nibbles(head + i, numbers + place_of(i) * stride, stride, scales[i / kKvGroup * stride]);
      return;
    }
    float inverse = 0;
    for_vectors(dim_, [&](int i, int lanes) {
      const Floats x = finite_in_half(load(head + i, lanes));
      Number narrowed[kLanes];
      if constexpr (kScaled) {
        if (i % kKvGroup == 0) inverse = store_scale(head + i, scales[i / kKvGroup * stride]);
        store_bytes(narrowed, round_to_ints(min(splat(127.0F), max(splat(-127.0F), x * inverse))));
      } else {
        store(narrowed, to_halves(x));
      }
      for (int lane = 0; lane < lanes; ++lane) numbers[(i + lane) * stride] = narrowed[lane];
    });
  }

  static void narrow_to_nibbles(const float* group, int8_t* bytes, int stride, uint16_t& scale) {
    constexpr float kLargestScale = 8188;  // Keeps the lowest level finite in half precision.
    float largest = 0;
    for (int i = 0; i < kKvGroup; ++i) largest = std::abs(group[i]) > std::abs(largest) ? group[i] : largest;
    scale = float_to_half(std::clamp(largest / -8, -kLargestScale, kLargestScale));
    const float inverse = half_to_float(scale) == 0 ? 0 : 1 / half_to_float(scale);
    int8_t levels[kKvGroup];
    for (int i = 0; i < kKvGroup; i += kLanes)
      store_bytes(levels + i, round_to_ints(min(splat(7.0F), max(splat(-8.0F), load(group + i) * inverse))));
    for (size_t i = 0; i < kHalfGroup; ++i)
      bytes[i * stride] = static_cast<int8_t>((levels[i] & 15) | levels[i + kHalfGroup] * 16);
  }

  // Returns the inverse of the scale as it was rounded.
  static float store_scale(const float* group, uint16_t& scale) {
    Floats magnitudes{};
    for (int i = 0; i < kKvGroup; i += kLanes)
      magnitudes = max(abs(finite_in_half(load(group + i))), magnitudes);
    scale = float_to_half(largest_lane(magnitudes) / 127);
    return scale == 0 ? 0 : 1 / half_to_float(scale);
  }

  Number* numbers_;
  int dim_;
};

}  // namespace stoker::cpu::STOKER_ISA
