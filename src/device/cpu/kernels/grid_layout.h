#pragma once

#include "device/cpu/kernels/grid_points.h"
#include "device/cpu/kernels/quantized_layout.h"

namespace stoker::cpu::STOKER_ISA {

// What the blocks of any grid become before they are multiplied: a byte for each weight.
template <int Group, int LargestLevel, bool Interleaves>
struct ExpandedGrid : BlockTraits<256, Group, 7, kGridOffset> {
  static constexpr int kLargestLevel = LargestLevel;
  static constexpr bool kInterleaves = Interleaves;  // As grid_levels does.
  static constexpr bool kGrid = true;
  static constexpr float kUnit = 0.125F;
  uint16_t super_scale() const;
};

// A point of IQ3_XXS is a quad of weights. Without AVX-512's permutations, it is quickest to copy each from a
// table that has it with all signs.
template <typename Block>
constexpr bool kCopiesQuads = Block::kPointLength == 4 && kLanes < 16;

template <typename Block>
constexpr auto kSignedQuads = [] {
  std::array<uint32_t, 16 * Block::kPoints> quads{};
  for (int index = 0; index < std::ssize(quads); ++index) {
    for (int i = 0; i < 4; ++i) {
      const int magnitude = Block::coordinate(index % Block::kPoints, i);
      quads[index] |= (kGridOffset + ((index / Block::kPoints >> i & 1) != 0 ? -magnitude : magnitude))
                      << 8 * i;
    }
  }
  return quads;
}();

template <typename Block>
using ExpandedFrom =
    ExpandedGrid<Block::kGroup, kIsShiftedGrid<Block> ? 9 : kGridOffset - 1, !kCopiesQuads<Block>>;

// How a panel holds the blocks of a grid: as their points, at most 8 % larger than in the file. A step is two
// octets, one in each half of a row's word.
template <typename Block>
struct GridLayout {
  using Expanded = QuantizedLayout<ExpandedFrom<Block>>;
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
    const auto* weights = reinterpret_cast<const Weights*>(panel);
    alignas(sizeof(Octets)) uint16_t digits[2][kPointsOfVector];
    if constexpr (!kCopiesQuads<Block>) {
      read_points(*weights, 0, digits[0]);
      look_up_digits<Block, kPointsOfVector>(digits[0]);
    }
    for (int turn = 0, turns = blocks * kPanelVectors; turn < turns; ++turn) {
      const Weights& own = weights[turn / kPanelVectors];
      auto& out = reinterpret_cast<typename Expanded::Weights*>(expanded)[turn / kPanelVectors];
      if (turn % kPanelVectors == 0) {
        prefetcher.keep_up_with(own);
        std::memcpy(out.scales, own.halves, sizeof(own.halves));
      }
      expand_scales(own, turn % kPanelVectors * kLanes, out);
      if constexpr (kCopiesQuads<Block>) {
        copy_quads(own, turn % kPanelVectors * kLanes, out);
        continue;
      }
      const int next = turn + 1;
      uint16_t* next_points = next < turns ? digits[next % 2] : nullptr;
      if (next_points) read_points(weights[next / kPanelVectors], next % kPanelVectors * kLanes, next_points);
      expand_rows(own, turn % kPanelVectors * kLanes, digits[turn % 2], next_points, out);
    }
  }

 private:
  static constexpr int kPointsOfVector = kLanes * kLength / Block::kPointLength;

  // With one point to an octet, a word's even bytes serve one step and its odd bytes the next.
  static constexpr int place(int i) { return kTwoPoints ? i : (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; }

  template <typename Planes>
  STOKER_INLINE static Octets bytes_of_step(const Planes& planes, int row, int quad, int odd) {
    return Octets(planes.quad(row, quad)) >> 8 * odd & 0xff;
  }

  STOKER_INLINE static void read_points(const Weights& weights, int row, uint16_t* points) {
    STOKER_UNROLL for (int i = 0; i < kPointsOfVector / kOctetLanes; ++i) {
      Octets own = bytes_of_step(weights.low, row, i / 2, i % 2);
      if constexpr (kHighBits > 0)
        own |= bytes_of_step(weights.high, row, i / 2, i % 2) << 8 & (Block::kPoints - 1);
      store(points + i * kOctetLanes, own);
    }
  }

  STOKER_INLINE static void expand_scales(const Weights& weights, int row, typename Expanded::Weights& out) {
    constexpr auto kRaise = static_cast<uint32_t>(Block::kUnit / ExpandedFrom<Block>::kUnit);
    STOKER_UNROLL for (int quad = 0; quad < kGroups / 4; ++quad) {
      out.factors.set_quad(row, quad,
                           (2 * weights.scales.quad(row, quad) + 0x01010101) * kRaise + 0x80808080);
    }
  }

  // Loads are the limit, so each takes four indices: those of two rows, for two quads that lie two apart.
  STOKER_INLINE static void copy_quads(const Weights& weights, int row, typename Expanded::Weights& out) {
    constexpr int kSteps = kLength / 8;
    alignas(sizeof(Octets)) uint64_t indices[kSteps][kLanes / 2];
    STOKER_UNROLL for (int step = 0; step < kSteps; ++step) {
      store(indices[step], bytes_of_step(weights.low, row, step / 2, step % 2) |
                               bytes_of_step(weights.signs, row, step / 2, step % 2) << 8);
    }
    for (int unit = 0; unit < kSteps / 4; ++unit) {
      STOKER_UNROLL for (int step = 0; step < 4; ++step) {
        STOKER_UNROLL for (int half = 0; half < 2; ++half) {
          Words levels{};
          STOKER_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            levels[lane] =
                kSignedQuads<Block>[indices[4 * unit + step][lane / 2] >> (lane % 2 * 32 + half * 16) &
                                    0xffff];
          }
          out.units[unit].set_quad(row, step / 2 * 4 + step % 2 + 2 * half, levels);
        }
      }
    }
  }

  // Meanwhile it looks up the next vector's points, which needs other parts of the processor.
  STOKER_INLINE static void expand_rows(const Weights& weights, int row, const uint16_t* digits,
                                        uint16_t* next_points, typename Expanded::Weights& out) {
    STOKER_UNROLL for (int step = 0; step < kOctets / 2; ++step) {
      constexpr int kPointsOfStep = kPointsPerOctet<Block> * kOctetLanes;
      if (next_points) look_up_digits<Block, kPointsOfStep>(next_points + step * kPointsOfStep);
      Octets own[kPointsPerOctet<Block>];
      std::memcpy(own, digits + step * kPointsOfStep, sizeof(own));
      Octets signs{};
      if constexpr (kShifted) {
        signs = -(bytes_of_step(weights.high, row, step / 2, step % 2) >> 3);
      } else {
        signs = Octets(weights.signs.quad(row, step));
      }
      STOKER_UNROLL for (int j = 0; j < 4; ++j) out.units[step / 2].set_quad(
          row, step % 2 * 4 + j, grid_levels<Block>(own, signs, j));
    }
  }
};

}  // namespace stoker::cpu::STOKER_ISA
