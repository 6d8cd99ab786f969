#pragma once

#include "device/cpu/kernels/grid_points.h"
#include "device/cpu/stored/kernels/steps.h"

// The step along a stored row for the IQ1, IQ2 and IQ3 types. `First` counts a block's octets.
namespace stoker::cpu::STOKER_ISA::stored {

// Where a block has a field of each octet, in bits. The fields of `run` octets follow each other from `start`
// on, with one for every `sharing` of them, and the next run lies `stride` further.
struct FieldPlaces {
  int bits;
  int sharing = 1;
  int run = 32;
  int stride = 0;
  int start = 0;

  // Within the 16 bytes that hold it.
  constexpr uint32_t of(int octet) const {
    return (octet / run * stride + start + octet % run / sharing * bits) % 128;
  }
  constexpr uint32_t two_bytes(int octet) const { return of(octet) / 8 | (of(octet) / 8 + 1) % 16 << 8; }
  constexpr uint32_t to_top(int octet) const { return 1U << (16 - bits - of(octet) % 8); }
};

// Each piece of `source` has the 16 bytes for its lanes. A product stands in for a shift that differs by
// lane.
template <int First, FieldPlaces Places>
STOKER_INLINE Octets bit_fields(Words source) {
  constexpr Words kTwoBytes = make_words([](int lane) {
    return Places.two_bytes(First + 2 * lane) | Places.two_bytes(First + 2 * lane + 1) << 16;
  });
  constexpr Words kToTop = make_words(
      [](int lane) { return Places.to_top(First + 2 * lane) | Places.to_top(First + 2 * lane + 1) << 16; });
  return Octets(shuffle(source, kTwoBytes)) * Octets(kToTop) >> (16 - Places.bits);
}

// An array of 8 or 16 bytes, in every piece.
template <typename Array>
STOKER_INLINE Words repeat_array(const Array& array) {
  using Longs [[gnu::vector_size(kBytes)]] = uint64_t;
  if constexpr (sizeof(array) == sizeof(Piece)) return repeat(load<Piece>(&array));
  return Words(load<uint64_t>(&array) + Longs{});
}

STOKER_INLINE Octets widen_bytes(const uint8_t* bytes) {
  using Narrow [[gnu::vector_size(kOctetLanes)]] = uint8_t;
  return __builtin_convertvector(load<Narrow>(bytes), Octets);
}

STOKER_INLINE Octets spread_signs(Octets eight) { return (eight & 15) | (eight & 0xf0) << 4; }

STOKER_INLINE Octets complete_signs(Octets seven) {
  static constexpr uint8_t kEighth[16] = {0, 8, 8, 0, 8, 0, 0, 8, 8, 0, 0, 8, 0, 8, 8, 0};
  const Octets signs = spread_signs(seven);
  return signs | Octets(look_up_bytes(kEighth, Words((signs ^ signs << 8) & 0x0f00)));
}

// The signs as grid_levels takes them, and the scales without their lowest bit.
struct OctetFields {
  Octets points;
  Octets signs;
  Octets scales;
  Octets second_points{};  // For IQ3.
};

template <int First, typename Block>
STOKER_INLINE OctetFields octet_fields(const Block& block) {
  constexpr FieldPlaces kNibbleOfPair{.bits = 4, .sharing = 2};
  if constexpr (kIsOneOf<Block, BlockIQ2_XXS>) {
    constexpr FieldPlaces kPoints{.bits = 8, .run = 4, .stride = 64};
    constexpr FieldPlaces kSigns{.bits = 7, .run = 4, .stride = 64, .start = 32};
    constexpr FieldPlaces kScales{.bits = 4, .sharing = 4, .run = 4, .stride = 64, .start = 60};
    const auto groups = load<Words>(&block.groups[First / 4]);
    return {bit_fields<First, kPoints>(groups), complete_signs(bit_fields<First, kSigns>(groups)),
            bit_fields<First, kScales>(groups)};
  } else if constexpr (kIsOneOf<Block, BlockIQ3_XXS>) {
    constexpr FieldPlaces kSigns{.bits = 7, .run = 4, .stride = 32};
    constexpr FieldPlaces kScales{.bits = 4, .sharing = 4, .run = 4, .stride = 32, .start = 28};
    constexpr int kAt = First / 16 * 16;
    const Words groups =
        load_pieces<kAt, kAt, kAt + 16, kAt + 16>(reinterpret_cast<const uint8_t*>(block.groups));
    const auto both = load<Octets>(&block.points[2 * First]);
    return {both & 0xff, complete_signs(bit_fields<First, kSigns>(groups)),
            bit_fields<First, kScales>(groups), both >> 8};
  } else if constexpr (kIsOneOf<Block, BlockIQ3_S>) {
    const auto both = load<Octets>(&block.points_low[2 * First]);
    const Octets high = bit_fields<First, FieldPlaces{.bits = 2}>(repeat_array(block.points_high));
    const Words scales = load<uint32_t>(block.scales) + Words{};
    return {(both & 0xff) | (high & 1) << 8, spread_signs(widen_bytes(block.signs + First)),
            bit_fields<First, FieldPlaces{.bits = 4, .sharing = 4}>(scales), both >> 8 | (high & 2) << 7};
  } else if constexpr (kIsOneOf<Block, BlockIQ2_XS>) {
    const auto both = load<Octets>(block.points_and_signs + First);
    return {both & 511, complete_signs(both >> 9),
            bit_fields<First, kNibbleOfPair>(repeat_array(block.scales))};
  } else if constexpr (kIsOneOf<Block, BlockIQ2_S>) {
    const Octets high = bit_fields<First, FieldPlaces{.bits = 2}>(repeat_array(block.points_high));
    return {widen_bytes(block.points_low + First) | high << 8,
            spread_signs(widen_bytes(block.sign_bytes + First)),
            bit_fields<First, kNibbleOfPair>(repeat_array(block.scales))};
  } else if constexpr (kIsOneOf<Block, BlockIQ1_S>) {
    constexpr FieldPlaces kHigh{.bits = 3, .run = 4, .stride = 16};
    constexpr FieldPlaces kScaleAndShift{.bits = 4, .sharing = 4, .run = 4, .stride = 16, .start = 12};
    const Words groups = repeat_array(block.groups);
    const Octets top = bit_fields<First, kScaleAndShift>(groups);
    return {widen_bytes(block.points_low + First) | bit_fields<First, kHigh>(groups) << 8, -(top >> 3),
            top & 7};
  } else {
    constexpr FieldPlaces kScales{.bits = 3, .sharing = 2, .run = 8, .stride = 16};
    const Octets nibbles = bit_fields<First, FieldPlaces{.bits = 4}>(repeat_array(block.nibbles));
    return {widen_bytes(block.points_low + First) | (nibbles & 7) << 8, -(nibbles >> 3),
            bit_fields<First, kScales>(repeat_array(block.scales))};
  }
}

template <typename Block>
struct GridStep {
  static constexpr int kLength = Block::kLength;
  static constexpr size_t kStoredBytes = sizeof(Block);

  struct alignas(kBytes) Input {
    int8_t codes[kLength];
    int16_t negated_sums[kLength / 8];  // By octet.
    float scale;
  };

  static void convert(const float* numbers, Input& input) {
    input.scale = Block::kUnit * quantize<kLength>(numbers, input.codes);
    for (int first = 0; first < kLength / 8; first += kOctetLanes) {
      int8_t* codes = input.codes + 8 * first;
      interleave_octets<kOctetLanes>(codes);
      Shorts sums{};
      for (int j = 0; j < 4; ++j)
        sums -= multiply_bytes<false>(kEachByte + Words{}, load<Words>(codes + j * kBytes));
      store(input.negated_sums + first, sums);
    }
  }

  template <int Tokens>
  static void accumulate(const std::byte* stored, const Input* const* inputs, RowSums* sums) {
    const auto& block = *reinterpret_cast<const Block*>(stored);
    Ints dots[Tokens] = {};
    for_byte_vectors<kLength / 4>([&]<int FirstByte>() STOKER_INLINE_LAMBDA {
      constexpr int kFirst = FirstByte / 2;
      const OctetFields octets = octet_fields<kFirst>(block);
      const auto scales = Shorts(2 * octets.scales + 1);
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        dots[token] = add_products(dots[token], load<Shorts>(inputs[token]->negated_sums + kFirst),
                                   scales * kGridOffset);
      }
      Octets digits[kPointsPerOctet<Block>] = {digits_of<Block>(octets.points)};
      if constexpr (kPointsPerOctet<Block> == 2) digits[1] = digits_of<Block>(octets.second_points);
      STOKER_UNROLL for (int j = 0; j < 4; ++j) {
        const Words levels = grid_levels<Block>(digits, octets.signs, j);
        STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
          const auto activations = load<Words>(inputs[token]->codes + 8 * kFirst + j * kBytes);
          dots[token] = add_products(dots[token], multiply_bytes<false>(levels, activations), scales);
        }
      }
    });
    const Floats scale = splat_half(block.super_scale());
    STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
      sums[token][0] = fma(to_floats(dots[token]), scale * inputs[token]->scale, sums[token][0]);
    }
  }
};

}  // namespace stoker::cpu::STOKER_ISA::stored
