#pragma once

#include <array>

#include "device/cpu/kernels/bit_planes.h"
#include "formats/blocks.h"

namespace stoker::cpu::STOKER_ISA {

// How a panel holds GGUF blocks of one type, and how activations are quantised to meet them.
template <typename Block>
struct QuantizedLayout {
  static constexpr int kLength = Block::kLength;
  static constexpr int kGroup = Block::kGroup;
  static constexpr int kGroups = kLength / kGroup;
  static constexpr int kUnitLength = 32;  // Codes that fill whole lines at any number of bits.
  static constexpr bool kHasMin = Block::kHasMin;
  static constexpr size_t kStoredBytes = sizeof(Block);

  // IQ3_S has only odd codes, so their lowest bit is not stored.
  static constexpr bool kOddCodes = std::is_same_v<Block, BlockIQ3_S>;
  static constexpr int kCodeBits = Block::kBits - kOddCodes;

  // What enters a dot product is a weight's level plus kOffset.
  using Dot = ByteDot<Block::kLookup ? 8 : Block::kBits>;
  static constexpr int kOffset = Dot::kSigned ? 0 : Block::kLookup ? 128 : Block::kZero;

  // Blocks of several groups have small integer factors: the scales, then any minimums.
  static constexpr int kFactors = kGroups * (1 + kHasMin);
  static constexpr int kFactorBits = kFactors == 32 ? 4 : kFactors == 16 && Block::kBits < 6 ? 6 : 8;
  static constexpr int kFactorOffset = kHasMin ? 0 : 1 << (kFactorBits - 1);

  struct NoFactors {};
  struct Weights {
    uint16_t halves[1 + kHasMin][kPanelRows];  // The scale, then any minimum.
    [[no_unique_address]] std::conditional_t<kGroups == 1, NoFactors, BitPlanes<kFactorBits, kFactors>>
        factors;
    BitPlanes<kCodeBits, kUnitLength> units[kLength / kUnitLength];
  };

  // Activations have one scale per block of weights, as in llama.cpp.
  struct Input {
    float scale;
    // The group's sum of codes, as the term that it takes part in needs it. With minimums: negated, or times
    // the scale in blocks of one group. Without: times -kOffset.
    std::conditional_t<kHasMin, float, int32_t> corrections[kGroups];
    int8_t codes[kLength];
  };

  static constexpr auto kLevels = [] {
    std::array<uint8_t, 16> levels{};
    for (int code = 0; code < 16; ++code) levels[code] = block_level<Block>(code) + kOffset;
    return levels;
  }();

  // Four levels plus kOffset for each of a vector of rows.
  STOKER_INLINE static Words operands(const BitPlanes<kCodeBits, kUnitLength>& unit, int row, int quad) {
    const Words codes = unit.quad(row, quad);
    if constexpr (Block::kLookup) return look_up_bytes(kLevels.data(), codes);
    if constexpr (kOddCodes) return (codes + codes) | 0x01010101;
    return codes;
  }

  static void pack(const std::byte* stored, int /*count*/, int row, Weights& weights) {
    const auto& block = *reinterpret_cast<const Block*>(stored);
    weights.halves[0][row] = block.super_scale();
    if constexpr (kHasMin) weights.halves[1][row] = block.super_min();
    if constexpr (kGroups > 1) {
      uint8_t factors[kFactors];
      STOKER_UNROLL for (int group = 0; group < kGroups; ++group) {
        factors[group] = block.scale(group) + kFactorOffset;
        if constexpr (kHasMin) factors[kGroups + group] = block.min(group);
      }
      weights.factors.set(row, factors);
    }
    uint8_t codes[kLength];
    // In runs of 16 codes all shifts are constant, so the inner loop becomes a few vector instructions.
    STOKER_UNROLL for (int first = 0; first < kLength; first += 16) {
      for (int i = 0; i < 16; ++i) codes[first + i] = (block.code(first + i) >> kOddCodes) ^ kSignFlip;
    }
    for (int first = 0; first < kLength; first += kUnitLength)
      weights.units[first / kUnitLength].set(row, codes + first);
  }

  static float weight(const Weights& weights, int row, int i) {
    const int stored = weights.units[i / kUnitLength].field(row, i % kUnitLength) ^ kSignFlip;
    const float scaled =
        factor(weights, row, i / kGroup) * block_level<Block>(kOddCodes ? 2 * stored + 1 : stored);
    if constexpr (!kHasMin) return scaled;
    const float minimum = factor(weights, row, kGroups + i / kGroup);
    return kGroups == 1 ? scaled + minimum : scaled - minimum;
  }

  static void convert(const float* numbers, int /*count*/, Input& input) {
    Floats magnitudes{};
    STOKER_UNROLL for (int i = 0; i < kLength; i += kLanes) magnitudes =
        max(abs(load(numbers + i)), magnitudes);
    const float largest = largest_lane(magnitudes);
    const float inverse = largest > 1e-30F ? 127 / largest : 0;
    input.scale = largest / 127;
    for (int group = 0; group < kGroups; ++group) {
      Ints sums{};
      STOKER_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
        const Ints codes = round_to_ints(load(numbers + group * kGroup + i) * inverse);
        store_bytes(input.codes + group * kGroup + i, codes);
        sums += codes;
      }
      if constexpr (kHasMin) {
        input.corrections[group] = sum_of_lanes(sums) * (kGroups == 1 ? input.scale : -1);
      } else {
        input.corrections[group] = sum_of_lanes(sums) * -kOffset;
      }
    }
  }

 private:
  static constexpr int kSignFlip = kCodeBits == 8 && Dot::kSigned ? 0x80 : 0;

  static float factor(const Weights& weights, int row, int index) {
    const float half = half_to_float(weights.halves[index / kGroups][row]);
    if constexpr (kGroups > 1) return half * (weights.factors.field(row, index) - kFactorOffset);
    return half;
  }
};

}  // namespace stoker::cpu::STOKER_ISA
