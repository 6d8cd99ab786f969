#pragma once

#include "device/cpu/kernels/bit_planes.h"
#include "device/cpu/kernels/grid_points.h"
#include "device/cpu/kernels/levels.h"

namespace stoker::cpu::STOKER_ISA {

// How a panel holds blocks of one type, and how activations are quantised to meet them.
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
  static constexpr int kCodeBits = Block::kGrid ? 8 : Block::kBits - kOddCodes;

  // What enters a dot product is a weight's level plus kOffset.
  using Dot = ByteDot<kLevelBits<Block>>;
  static constexpr int kOffset = Dot::kSigned ? 0 : kLevelOffset<Block>;

  // See integer_scales.h.
  static constexpr bool kScalesAsIntegers = kLanes == 8 && HasHalfScale<Block> && kGroups > 1;

  // Where sums are held in 16 bits, the offset would shorten their runs. So a run starts from its share of
  // the correction: it may wrap around on its way, and only its end must fit.
  static constexpr int kQuadsThatFit = INT16_MAX / (2 * 127 * kLargestLevel<Block>);
  static constexpr bool kCorrectsRuns =
      Dot::kHasShortSums && kOffset != 0 &&
      (kScalesAsIntegers || (kQuadsThatFit > Dot::kLongestRun && 4 * Dot::kLongestRun < kGroup));
  static constexpr int kRunLength =
      std::min<int>(4 * (kCorrectsRuns ? std::bit_floor(unsigned{kQuadsThatFit}) : Dot::kLongestRun), kGroup);

  // A block's scales stay as the file has them: its halves, a byte for each group of FP4, or the word of an
  // IntegerBlock.
  static constexpr bool kHasHalves = HasHalfScale<Block>;
  using Scale = std::conditional_t<kHasHalves, uint16_t, std::conditional_t<kHasMin, uint32_t, uint8_t>>;

  // A factor is a group's scale or, after all of those, its minimum. With halves and several groups, a block
  // has a small integer for each.
  static constexpr int kFactors = kGroups * (1 + kHasMin);
  static constexpr bool kHasSmallFactors = kHasHalves && kGroups > 1;
  static constexpr int kFactorBits = kFactors == 32 ? 4 : kFactors == 16 && Block::kBits < 6 ? 6 : 8;
  static constexpr int kFactorOffset = kHasMin ? 0 : 1 << (kFactorBits - 1);

  struct NoFactors {};
  struct Weights {
    Scale scales[kHasHalves ? 1 + kHasMin : kGroups][kPanelRows];
    [[no_unique_address]] std::conditional_t<kHasSmallFactors, BitPlanes<kFactorBits, kFactors>, NoFactors>
        factors;
    BitPlanes<kCodeBits, kUnitLength> units[kLength / kUnitLength];
  };

  using Correction =
      std::conditional_t<kHasMin, std::conditional_t<kScalesAsIntegers, int16_t, float>, int32_t>;

  // Activations have one scale per block of weights, as in llama.cpp.
  struct Input {
    float scale;
    // The group's sum of codes, as the term that it takes part in needs it. With minimums: negated, or times
    // the scale in blocks of one group. Without: times -kOffset, and with kCorrectsRuns for each half of
    // each run's lanes.
    Correction corrections[kCorrectsRuns ? kLength / kRunLength : kGroups];
    int8_t codes[kLength];
  };

  // Four levels plus kOffset for each of a vector of rows.
  STOKER_INLINE static Words operands(const BitPlanes<kCodeBits, kUnitLength>& unit, int row, int quad) {
    const Words codes = unit.quad(row, quad);
    if constexpr (Block::kLookup) return look_up_bytes(kLevelTable<Block, kOffset>.data(), codes);
    if constexpr (kOddCodes) return (codes + codes) | 0x01010101;
    return codes;
  }

  // For a vector of rows. The minimum of a block of one group is to be added, any other subtracted.
  STOKER_INLINE static Floats factor(const Weights& weights, int row, int index) {
    if constexpr (kHasHalves) {
      const Floats half = from_halves(load<Halves>(&weights.scales[index / kGroups][row]));
      if constexpr (kHasSmallFactors) {
        const Words field = weights.factors.quad(row, index / 4) >> index % 4 * 8 & 0xff;
        return to_floats(Ints(field) - kFactorOffset) * half;
      }
      return half;
    } else if constexpr (kHasMin) {
      const auto joined = load<Words>(&weights.scales[0][row]);
      const auto scale = Floats(joined & ~Block::kZeroMask);
      return index == 0 ? scale : scale * to_floats(kSignFlip - Ints(joined & Block::kZeroMask));
    } else if constexpr (std::is_same_v<Block, BlockNVFP4>) {
      return load_shrunk_e4m3(&weights.scales[index][row]) * 128;
    } else {
      const auto exponents =
          Words(load_bytes(reinterpret_cast<const int8_t*>(&weights.scales[0][row])) & 0xff);
      return Floats(exponents << 23) / 2;
    }
  }

  static void pack(const std::byte* stored, int /*count*/, int row, Weights& weights) {
    const auto& block = *reinterpret_cast<const Block*>(stored);
    pack_scales(block, row, weights);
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
    const auto factor_of = [&](int index) {
      return factor(weights, row / kLanes * kLanes, index)[row % kLanes];
    };
    if constexpr (kHasMin && !kHasHalves) return factor_of(0) * (stored - kSignFlip) + factor_of(1);
    const float scaled = factor_of(i / kGroup) * Block::level(kOddCodes ? 2 * stored + 1 : stored);
    if constexpr (!kHasMin) return scaled;
    const float minimum = factor_of(kGroups + i / kGroup);
    return kGroups == 1 ? scaled + minimum : scaled - minimum;
  }

  static void convert(const float* numbers, int /*count*/, Input& input) {
    Floats magnitudes{};
    STOKER_UNROLL for (int i = 0; i < kLength; i += kLanes) magnitudes =
        max(abs(load(numbers + i)), magnitudes);
    const float largest = largest_lane(magnitudes);
    const float inverse = largest > 1e-30F ? 127 / largest : 0;
    input.scale = largest / 127 * Block::kUnit;
    for (int group = 0; group < kGroups; ++group) {
      Ints sums{};
      STOKER_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
        const Ints codes = round_to_ints(load(numbers + group * kGroup + i) * inverse);
        store_bytes(input.codes + group * kGroup + i, codes);
        sums += codes;
      }
      if constexpr (kHasMin && kGroups == 1) {
        input.corrections[group] = sum_of_lanes(sums) * input.scale;
      } else if constexpr (kHasMin) {
        input.corrections[group] = static_cast<Correction>(-int64_t{sum_of_lanes(sums)});
      } else if constexpr (!kCorrectsRuns) {
        input.corrections[group] = sum_of_lanes(sums) * -kOffset;
      }
    }
    if constexpr (requires { requires Block::kInterleaves; }) {
      for (int first = 0; first < kLength; first += 16) interleave_octets<2>(input.codes + first);
    }
    if constexpr (kCorrectsRuns) correct_runs(input);
  }

 private:
  static void correct_runs(Input& input) {
    for (int run = 0; run < kLength / kRunLength; ++run) {
      uint16_t halves[2] = {};
      STOKER_UNROLL for (int i = 0; i < kRunLength; ++i) halves[i / 2 % 2] -=
          kOffset * input.codes[run * kRunLength + i];
      input.corrections[run] = load<int32_t>(halves);
    }
  }

  static constexpr int kSignFlip = kCodeBits == 8 && Dot::kSigned ? 0x80 : 0;

  static void pack_scales(const Block& block, int row, Weights& weights) {
    if constexpr (kHasHalves) {
      weights.scales[0][row] = block.super_scale();
      if constexpr (kHasMin) weights.scales[1][row] = block.super_min();
    } else if constexpr (kHasMin) {
      weights.scales[0][row] = block.scale_and_zero;
    } else if constexpr (std::is_same_v<Block, BlockNVFP4>) {
      for (int group = 0; group < kGroups; ++group) weights.scales[group][row] = block.scale_bits(group);
    } else {
      weights.scales[0][row] = block.scale_e8m0;
    }
    if constexpr (kHasSmallFactors) {
      uint8_t factors[kFactors];
      STOKER_UNROLL for (int group = 0; group < kGroups; ++group) {
        factors[group] = block.scale(group) + kFactorOffset;
        if constexpr (kHasMin) factors[kGroups + group] = block.min(group);
      }
      weights.factors.set(row, factors);
    }
  }
};

}  // namespace stoker::cpu::STOKER_ISA
