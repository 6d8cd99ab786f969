#pragma once

#include "device/cpu/kernels/grid_points.h"
#include "device/cpu/kernels/quantized_layout.h"

namespace stoker::cpu::STOKER_ISA {

// What the blocks of any grid become before they are multiplied: a byte for each weight.
template <int Group>
struct ExpandedGrid : BlockTraits<256, Group, 7, kGridOffset> {
  static constexpr bool kGrid = true;
  static constexpr float kUnit = 0.125F;
  uint16_t super_scale() const;
};

// How a panel holds the blocks of a grid: as their points, at most 8 % larger than in the file. A step is two
// octets, one in each half of a row's word.
template <typename Block>
struct GridLayout {
  using Expanded = QuantizedLayout<ExpandedGrid<Block::kGroup>>;
  static constexpr int kLength = Block::kLength;
  static constexpr size_t kStoredBytes = sizeof(Block);
  static constexpr int kOctets = kLength / 8;
  static constexpr int kGroups = kLength / Block::kGroup;
  static constexpr bool kShifted = kIsShiftedGrid<Block>;
  static constexpr bool kTwoPoints = Block::kPointLength == 4;
  static constexpr int kHighBits = std::bit_width(Block::kPoints / 256U) - 1 + kShifted;  // Then any shift.

  template <int>
  struct Nothing {};
  struct Weights {
    uint16_t halves[kPanelRows];
    BitPlanes<4, kGroups> scales;  // Without their lowest bit, which is always set.
    BitPlanes<8, kLength / Block::kPointLength> low;
    [[no_unique_address]] std::conditional_t<kHighBits == 0, Nothing<0>,
                                             BitPlanes<std::max(kHighBits, 1), kOctets>> high;
    [[no_unique_address]] std::conditional_t<kShifted, Nothing<1>, BitPlanes<4, 2 * kOctets>> signs;
  };

  static void pack(const std::byte* stored, int /*count*/, int row, Weights& weights) {
    const auto& block = *reinterpret_cast<const Block*>(stored);
    weights.halves[row] = block.super_scale();
    uint8_t fields[2 * kOctets];
    const auto fill = [&](auto& planes, int count, const auto& field) {
      STOKER_UNROLL for (int i = 0; i < count; ++i) fields[i] = field(i);
      planes.set(row, fields);
    };
    fill(weights.scales, kGroups, [&](int i) { return block.scale(i) / 2; });
    fill(weights.low, kLength / Block::kPointLength, [&](int i) { return block.point(place(i)); });
    if constexpr (kShifted) {
      fill(weights.high, kOctets,
           [&](int i) { return block.point(place(i)) >> 8 | block.is_lowered(place(i)) << 3; });
    } else {
      if constexpr (kHighBits > 0)
        fill(weights.high, kOctets, [&](int i) { return block.point(place(i)) >> 8; });
      fill(weights.signs, 2 * kOctets, [&](int i) { return block.signs(i / 2) >> i % 2 * 4; });
    }
  }

  static float weight(const Weights& weights, int row, int i) {
    const int index = place(i / Block::kPointLength);
    int point = weights.low.field(row, index);
    if constexpr (kHighBits > 0) point |= weights.high.field(row, index) << 8;
    int level = Block::coordinate(point % Block::kPoints, i % Block::kPointLength);
    if constexpr (kShifted) {
      level += point < Block::kPoints ? 1 : -1;
    } else if ((weights.signs.field(row, i / 4) >> i % 4 & 1) != 0) {
      level = -level;
    }
    const int scale = 2 * weights.scales.field(row, i / Block::kGroup) + 1;
    return Block::kUnit * half_to_float(weights.halves[row]) * scale * level;
  }

  [[gnu::flatten]] static void expand(const std::byte* panel, int blocks, std::byte* expanded) {
    static_assert(kSliceLength / kLength * sizeof(typename Expanded::Weights) <= kMostExpandedBytes);
    Prefetcher prefetcher({panel + blocks * sizeof(Weights), kCacheLine});
    for (int block = 0; block < blocks; ++block) {
      const Weights& weights = reinterpret_cast<const Weights*>(panel)[block];
      auto& out = reinterpret_cast<typename Expanded::Weights*>(expanded)[block];
      prefetcher.keep_up_with(weights);
      std::memcpy(out.scales, weights.halves, sizeof(weights.halves));
      for (int row = 0; row < kPanelRows; row += kLanes) expand_rows(weights, row, out);
    }
  }

 private:
  // With one point to an octet, a word's even bytes serve one step and its odd bytes the next.
  static constexpr int place(int i) { return kTwoPoints ? i : (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; }

  STOKER_INLINE static void expand_rows(const Weights& weights, int row, typename Expanded::Weights& out) {
    constexpr auto kRaise = static_cast<uint32_t>(Block::kUnit / ExpandedGrid<Block::kGroup>::kUnit);
    STOKER_UNROLL for (int quad = 0; quad < kGroups / 4; ++quad) {
      out.factors.set_quad(row, quad,
                           (2 * weights.scales.quad(row, quad) + 0x01010101) * kRaise + 0x80808080);
    }
    for (int unit = 0; unit < kOctets / 4; ++unit) {
      STOKER_UNROLL for (int half = 0; half < 2; ++half) {
        const int step = 2 * unit + half;
        const auto own_bytes = [&](const auto& planes) {
          return Octets(planes.quad(row, unit)) >> 8 * half & 0xff;
        };
        Octets points = kTwoPoints ? Octets(weights.low.quad(row, step)) : own_bytes(weights.low);
        if constexpr (kHighBits > 0) points |= own_bytes(weights.high) << 8;
        Octets signs{};
        if constexpr (kShifted) {
          signs = Octets(Shorts(points << 4) >> 15);
          points &= Block::kPoints - 1;
        } else {
          signs = Octets(weights.signs.quad(row, step));
        }
        expand_points<Block>(
            points, signs, [&](int j, Words levels) { out.units[unit].set_quad(row, 4 * half + j, levels); });
      }
    }
  }
};

}  // namespace stoker::cpu::STOKER_ISA
