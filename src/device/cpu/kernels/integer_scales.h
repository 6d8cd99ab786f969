#pragma once

#include <new>

#include "device/cpu/kernels/quantized_layout.h"

// Blocks whose groups have small integer scales, on AVX2. The instruction that widens a run's 16-bit sums
// applies the scale for free, and takes the minimums two at a time, so only the whole block becomes a float.
// Sixteen registers hold few tokens' runs, too few to share the unpacking, so a slice that meets several
// tiles is unpacked once for all of them.
namespace stoker::cpu::STOKER_ISA {

template <typename Block>
struct IntegerScaledFormat;

#if defined(__AVX2__) && !defined(__AVX512F__)

template <typename Block>
struct IntegerScaledFormat : QuantizedLayout<Block> {
  using Layout = QuantizedLayout<Block>;
  using Layout::kGroup, Layout::kGroups, Layout::kHasMin, Layout::kLength, Layout::kUnitLength;
  using typename Layout::Dot, typename Layout::Input, typename Layout::Weights;
  static_assert(Layout::kOffset == 0 || Layout::kCorrectsRuns);

  static constexpr int kTileTokens = 4;
  static constexpr int kUnits = kLength / kUnitLength;
  static constexpr int kUnitQuads = kUnitLength / 4;
  static constexpr int kMinimumPairs = kHasMin ? kGroups / 2 : 0;

  struct Factors {
    explicit Factors(const Weights& weights) {
      for_outputs<1 + kHasMin>([&](int index, int vector) {
        of_block[index][vector] = from_halves(load<Halves>(&weights.scales[index][vector * kLanes]));
      });
      for_outputs<kGroups>([&](int group, int vector) {
        const Words quad = weights.factors.quad(vector * kLanes, group / 4);
        group_scales[group][vector] =
            widen_bytes(quad, group % 4, group % 4) - int16_t{Layout::kFactorOffset};
      });
      for_outputs<kMinimumPairs>([&](int pair, int vector) {
        const Words quad = weights.factors.quad(vector * kLanes, kGroups / 4 + pair / 2);
        minimum_pairs[pair][vector] = widen_bytes(quad, pair % 2 * 2, pair % 2 * 2 + 1);
      });
    }

    Floats of_block[1 + kHasMin][kPanelVectors];  // For its scales, and for its minimums.
    Shorts group_scales[kGroups][kPanelVectors];
    Shorts minimum_pairs[std::max(kMinimumPairs, 1)][kPanelVectors];
  };

  template <int Tokens>
  static void accumulate(const Weights& weights, const Input* inputs, Floats (*sums)[kPanelVectors],
                         Prefetcher& prefetcher) {
    add_block<Tokens>(Factors(weights), inputs, sums, prefetcher, [&](int unit, int quad, int vector) {
      return Layout::operands(weights.units[unit], vector * kLanes, quad);
    });
  }

  // The same products from a byte for each weight.
  struct Unpacked {
    using Input = Layout::Input;
    static constexpr int kLength = Layout::kLength;
    static constexpr int kTileTokens = IntegerScaledFormat::kTileTokens;

    struct Weights {
      explicit Weights(const Layout::Weights& packed) : factors(packed) {
        for (int unit = 0; unit < kUnits; ++unit) {
          for_outputs<kUnitQuads>([&](int quad, int vector) {
            operands[unit][quad][vector] = Layout::operands(packed.units[unit], vector * kLanes, quad);
          });
        }
      }

      Factors factors;
      Words operands[kUnits][kUnitQuads][kPanelVectors];
    };
    static_assert(kSliceLength / kLength * sizeof(Weights) <= kMostExpandedBytes);

    [[gnu::flatten]] static void expand(const std::byte* panel_slice, int blocks, std::byte* expanded) {
      for (int block = 0; block < blocks; ++block)
        new (expanded + block * sizeof(Weights))
            Weights(reinterpret_cast<const Layout::Weights*>(panel_slice)[block]);
    }

    template <int Tokens>
    static void accumulate(const Weights& weights, const Input* inputs, Floats (*sums)[kPanelVectors],
                           Prefetcher& prefetcher) {
      add_block<Tokens>(weights.factors, inputs, sums, prefetcher,
                        [&](int unit, int quad, int vector) { return weights.operands[unit][quad][vector]; });
    }
  };

 private:
  template <int Tokens>
  static void add_block(const Factors& factors, const Input* inputs, Floats (*sums)[kPanelVectors],
                        Prefetcher& prefetcher, const auto& operands_of) {
    constexpr size_t kUnitBytes = sizeof(Weights::units) / kUnits;
    prefetcher.keep_up_with<sizeof(Weights) - sizeof(Weights::units)>();
    Ints dots[Tokens][kPanelVectors];
    for_outputs<Tokens>([&](int token, int vector) { dots[token][vector] = Ints{}; });
    for (int unit = 0; unit < kUnits; ++unit) {
      prefetcher.keep_up_with<kUnitBytes>();
      STOKER_UNROLL for (int first = 0; first < kUnitLength; first += Layout::kRunLength)
          add_run<Tokens>(factors, inputs, unit, first, dots, operands_of);
    }
    for_outputs<Tokens>([&](int token, int vector) {
      Floats sum = to_floats(dots[token][vector]) * factors.of_block[0][vector];
      if constexpr (kHasMin) {
        Ints minimums{};
        STOKER_UNROLL for (int pair = 0; pair < kMinimumPairs; ++pair) {
          const Ints two_sums = splat(load<int32_t>(inputs[token].corrections + 2 * pair));
          minimums += add_pairs(factors.minimum_pairs[pair][vector], Shorts(two_sums));
        }
        sum = fma(to_floats(minimums), factors.of_block[1][vector], sum);
      }
      sums[token][vector] = fma(sum, splat(inputs[token].scale), sums[token][vector]);
    });
  }

  // The run that starts `first` codes into a unit.
  template <int Tokens>
  static void add_run(const Factors& factors, const Input* inputs, int unit, int first,
                      Ints (*dots)[kPanelVectors], const auto& operands_of) {
    constexpr int kRunLength = Layout::kRunLength;
    Ints runs[Tokens][kPanelVectors];
    for_outputs<Tokens>([&](int token, int vector) {
      runs[token][vector] = Ints{};
      if constexpr (Layout::kCorrectsRuns)
        runs[token][vector] =
            splat(inputs[token].corrections[unit * (kUnitLength / kRunLength) + first / kRunLength]);
    });
    STOKER_UNROLL for (int i = first; i < first + kRunLength; i += 4) {
      Words operands[kPanelVectors];
      for_outputs<1>([&](int, int vector) { operands[vector] = operands_of(unit, i / 4, vector); });
      for_outputs<Tokens>([&](int token, int vector) {
        const Ints codes = splat(load<int32_t>(inputs[token].codes + unit * kUnitLength + i));
        Ints& run = runs[token][vector];
        run = Dot::add(run, operands[vector], codes);
        if (i + 4 < first + kRunLength) return;
        const Shorts scales = factors.group_scales[unit * (kUnitLength / kGroup) + first / kGroup][vector];
        dots[token][vector] = pinned(dots[token][vector] + add_pairs(Shorts(run), scales));
      });
    }
  }
};

#endif

}  // namespace stoker::cpu::STOKER_ISA
