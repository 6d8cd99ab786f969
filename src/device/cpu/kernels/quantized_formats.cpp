#include "device/cpu/kernels/grid_layout.h"
#include "device/cpu/kernels/integer_scales.h"
#include "device/cpu/kernels/quantized_layout.h"

// Products with quantised weights: an exact integer dot product per group, scaled and added as a float.
namespace stoker::cpu::STOKER_ISA {
namespace {

template <typename Block>
struct QuantizedFormat : QuantizedLayout<Block> {
  using Layout = QuantizedLayout<Block>;
  using Layout::kFactors, Layout::kGroup, Layout::kGroups, Layout::kHasMin, Layout::kUnitLength;
  using typename Layout::Dot, typename Layout::Input, typename Layout::Weights;

  // More tokens would share the unpacking, but their integer and float sums would not both stay in registers.
  static constexpr int kTileTokens = 6;

  template <int Tokens>
  static void accumulate(const Weights& weights, const Input* inputs, Floats (*sums)[kPanelVectors],
                         Prefetcher& prefetcher) {
    prefetcher.keep_up_with(weights.scales);
    if constexpr (kGroups == 1) {
      accumulate_one_group<Tokens>(weights, inputs, sums, prefetcher);
    } else {
      accumulate_groups<Tokens>(weights, inputs, sums, prefetcher);
    }
  }

 private:
  // The dot products of levels and codes in the group that starts `first` codes into a unit.
  template <int Tokens>
  static void dot_group(const Weights& weights, const Input* inputs, int unit, int first,
                        Ints (*dots)[kPanelVectors]) {
    constexpr int kRunLength = Layout::kRunLength;
    for_outputs<Tokens>([&](int token, int vector) {
      dots[token][vector] = Ints{};
      if constexpr (Layout::kOffset != 0 && !Layout::kCorrectsRuns) {
        dots[token][vector] += inputs[token].corrections[unit * (kUnitLength / kGroup) + first / kGroup];
      }
    });
    STOKER_UNROLL for (int run = 0; run < kGroup; run += kRunLength) {
      Ints runs[Tokens][kPanelVectors];
      for_outputs<Tokens>([&](int token, int vector) {
        if constexpr (Layout::kCorrectsRuns) {
          runs[token][vector] =
              splat(inputs[token].corrections[(unit * kUnitLength + first + run) / kRunLength]);
        } else {
          runs[token][vector] = Dot::start(dots[token][vector]);
        }
      });
      STOKER_UNROLL for (int step = 0; step < kRunLength; step += 4) {
        const int i = first + run + step;
        Words operands[kPanelVectors];
        for_outputs<1>([&](int, int vector) {
          operands[vector] =
              Layout::operands(weights.units[unit + i / kUnitLength], vector * kLanes, i % kUnitLength / 4);
        });
        for_outputs<Tokens>([&](int token, int vector) {
          const Ints codes = splat(load<int32_t>(inputs[token].codes + unit * kUnitLength + i));
          runs[token][vector] = Dot::add(runs[token][vector], operands[vector], codes);
          if (step + 4 == kRunLength)
            dots[token][vector] = Dot::finish(dots[token][vector], runs[token][vector]);
        });
      }
    }
  }

  // The same where runs are so short that all tokens' would keep pushing the group's sums out of the
  // registers. Then the weights stay there instead, and the tokens pass one by one.
  template <int Tokens>
  static void dot_group_by_tokens(const Weights& weights, const Input* inputs, int unit, int first,
                                  const auto& take) {
    constexpr int kHeldLength = 16;
    Ints dots[Tokens][kPanelVectors];
    STOKER_UNROLL for (int held = first; held < first + kGroup; held += kHeldLength) {
      Words operands[kHeldLength / 4][kPanelVectors];
      for_outputs<kHeldLength / 4>([&](int quad, int vector) {
        operands[quad][vector] = Layout::operands(weights.units[unit], vector * kLanes, held / 4 + quad);
      });
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        Ints runs[kPanelVectors];
        STOKER_UNROLL for (int step = 0; step < kHeldLength; step += 4) {
          const int i = unit * kUnitLength + held + step;
          const Ints codes = splat(load<int32_t>(inputs[token].codes + i));
          for_outputs<1>([&](int, int vector) {
            Ints& run = runs[vector];
            if (step % Layout::kRunLength == 0)
              run = splat(inputs[token].corrections[unit * (kUnitLength / Layout::kRunLength) +
                                                    (held + step) / Layout::kRunLength]);
            run = Dot::add(run, operands[step / 4][vector], codes);
            if ((step + 4) % Layout::kRunLength != 0) return;
            const bool is_first = held == first && step < Layout::kRunLength;
            dots[token][vector] = Dot::finish(is_first ? Ints{} : dots[token][vector], run);
          });
        }
        if (held + kHeldLength == first + kGroup)
          for_outputs<1>([&](int, int vector) { take(token, vector, dots[token][vector]); });
      }
    }
  }

  template <int Tokens>
  static void accumulate_one_group(const Weights& weights, const Input* inputs, Floats (*sums)[kPanelVectors],
                                   Prefetcher& prefetcher) {
    prefetcher.keep_up_with(weights.units);
    Ints dots[Tokens][kPanelVectors];
    dot_group<Tokens>(weights, inputs, 0, 0, dots);
    Floats factors[kFactors][kPanelVectors];
    expand_factors(weights, factors);
    for_outputs<Tokens>([&](int token, int vector) {
      Floats sum =
          fma(to_floats(dots[token][vector]), factors[0][vector] * inputs[token].scale, sums[token][vector]);
      if constexpr (kHasMin) sum = fma(factors[1][vector], splat(inputs[token].corrections[0]), sum);
      sums[token][vector] = sum;
    });
  }

  static void expand_factors(const Weights& weights, Floats (*factors)[kPanelVectors]) {
    for_outputs<kFactors>([&](int index, int vector) {
      factors[index][vector] = Layout::factor(weights, vector * kLanes, index);
    });
  }

  template <int Tokens>
  static void accumulate_groups(const Weights& weights, const Input* inputs, Floats (*sums)[kPanelVectors],
                                Prefetcher& prefetcher) {
    Floats factors[kFactors][kPanelVectors];
    if constexpr (Layout::kHasSmallFactors) prefetcher.keep_up_with(weights.factors);
    expand_factors(weights, factors);
    Floats block_sums[Tokens][kPanelVectors];
    for_outputs<Tokens>([&](int token, int vector) { block_sums[token][vector] = Floats{}; });
    for (int unit = 0; unit < Layout::kLength / kUnitLength; ++unit) {
      prefetcher.keep_up_with(weights.units[unit]);
      STOKER_UNROLL for (int first = 0; first < kUnitLength; first += kGroup) {
        const int group = unit * (kUnitLength / kGroup) + first / kGroup;
        const auto take = [&](int token, int vector, Ints dot) {
          Floats sum = fma(to_floats(dot), factors[group][vector], block_sums[token][vector]);
          if constexpr (kHasMin)
            sum = fma(factors[kGroups + group][vector], splat(inputs[token].corrections[group]), sum);
          block_sums[token][vector] = sum;
        };
        if constexpr (Layout::kCorrectsRuns && Layout::kRunLength <= 16) {
          dot_group_by_tokens<Tokens>(weights, inputs, unit, first, take);
        } else {
          Ints dots[Tokens][kPanelVectors];
          dot_group<Tokens>(weights, inputs, unit, first, dots);
          for_outputs<Tokens>([&](int token, int vector) { take(token, vector, dots[token][vector]); });
        }
      }
    }
    for_outputs<Tokens>([&](int token, int vector) {
      sums[token][vector] = fma(block_sums[token][vector], splat(inputs[token].scale), sums[token][vector]);
    });
  }
};

template <typename Block>
using FormatFor = std::conditional_t<QuantizedLayout<Block>::kScalesAsIntegers, IntegerScaledFormat<Block>,
                                     QuantizedFormat<Block>>;

template <typename Block>
constexpr WeightFormat block_format() {
  WeightFormat format = Product<FormatFor<Block>>::kFormat;
  if constexpr (QuantizedLayout<Block>::kScalesAsIntegers) {
    using Unpacked = typename FormatFor<Block>::Unpacked;
    format.expand = Unpacked::expand;
    format.multiply_expanded = Product<Unpacked>::template multiply<>;
  }
  return format;
}

// The panel keeps the points. A slice of it is expanded once for all tokens, which a kernel for bytes then
// meets.
template <typename Block>
constexpr WeightFormat grid_format() {
  using Stored = GridLayout<Block>;
  using Expanded = FormatFor<ExpandedFrom<Block>>;
  return {.panel_rows = kPanelRows,
          .tile_tokens = Expanded::kTileTokens,
          .block_length = Block::kLength,
          .panel_block_bytes = sizeof(typename Stored::Weights),
          .tile_block_bytes = sizeof(typename Expanded::Input) * Expanded::kTileTokens,
          .pack_panel = Panels<Stored>::pack,
          .unpack_row = Panels<Stored>::unpack_row,
          .pack_tile = Product<Expanded>::pack_tile,
          .multiply = nullptr,
          .expand = Stored::expand,
          .multiply_expanded = Product<Expanded>::template multiply<>};
}

}  // namespace

WeightFormat quantized_format(DType type) {
  return visit_block_type(type, []<typename Block>(std::type_identity<Block>) -> WeightFormat {
    if constexpr (Block::kGrid) {
      return grid_format<Block>();
    } else if constexpr (IsFp8Block<Block>) {
      std::abort();  // See float_format.
    } else {
      return block_format<Block>();
    }
  });
}

}  // namespace stoker::cpu::STOKER_ISA
