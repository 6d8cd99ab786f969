#include "device/cpu/kernels/levels.h"
#include "device/cpu/kernels/product.h"
#include "formats/half.h"

// Products with F32, F16, BF16 and FP8 weights.
namespace stoker::cpu::STOKER_ISA {
namespace {

// A step holds `PerStep` consecutive weights of each row.
template <typename Number, int PerStep, typename Activation>
struct FloatLayout {
  static constexpr int kSteps = 16;
  static constexpr int kLength = kSteps * PerStep;
  static constexpr int kTileTokens = kRegisters * 3 / 4 / kPanelVectors;
  static constexpr size_t kStoredBytes = kLength * sizeof(Number);

  struct Weights {
    Number steps[kSteps][kPanelRows][PerStep];

    Number at(int row, int i) const { return steps[i / PerStep][row][i % PerStep]; }
  };

  struct Input {
    Activation numbers[kLength];
  };

  static void pack(const std::byte* stored, int count, int row, Weights& weights) {
    if (count == kLength) {
      STOKER_UNROLL for (int step = 0; step < kSteps; ++step) {
        std::memcpy(weights.steps[step][row], stored + step * PerStep * sizeof(Number),
                    PerStep * sizeof(Number));
      }
      return;
    }
    for (int i = 0; i < count; ++i)
      weights.steps[i / PerStep][row][i % PerStep] = load<Number>(stored + i * sizeof(Number));
  }
};

// Widens weights to floats, with Type::widen(first weight of a vector of rows, index within the step).
template <typename Type>
struct WidenedFormat : FloatLayout<typename Type::Number, Type::kPerStep, float> {
  using Layout = FloatLayout<typename Type::Number, Type::kPerStep, float>;
  using typename Layout::Input;
  using typename Layout::Weights;

  static float weight(const Weights& weights, int row, int i) { return Type::to_float(weights.at(row, i)); }

  static void convert(const float* numbers, int count, Input& input) {
    for (int i = 0; i < Layout::kLength; i += kLanes) {
      store(input.numbers + i, i < count ? load(numbers + i, count - i) : Floats{});
    }
  }

  template <int Tokens>
  static void accumulate(const Weights& weights, const Input* inputs, Floats (*sums)[kPanelVectors],
                         Prefetcher& prefetcher) {
    for (int step = 0; step < Layout::kSteps; ++step) {
      prefetcher.keep_up_with(weights.steps[step]);
      STOKER_UNROLL for (int index = 0; index < Type::kPerStep; ++index) {
        for_outputs<Tokens>([&](int token, int vector) {
          sums[token][vector] =
              fma(Type::widen(weights.steps[step][vector * kLanes], index),
                  splat(inputs[token].numbers[step * Type::kPerStep + index]), sums[token][vector]);
        });
      }
    }
  }
};

struct F32 {
  using Number = float;
  static constexpr int kPerStep = 1;
  static float to_float(float number) { return number; }
  static Floats widen(const float* numbers, int /*index*/) { return load(numbers); }
};

struct F16 {
  using Number = uint16_t;
  static constexpr int kPerStep = 1;
  static float to_float(uint16_t number) { return half_to_float(number); }
  static Floats widen(const uint16_t* numbers, int /*index*/) { return from_halves(load<Halves>(numbers)); }
};

template <typename Block>
struct Fp8Format {
  static constexpr int kLength = Block::kLength;
  static constexpr int kTileTokens = kRegisters * 5 / 8 / kPanelVectors;
  static constexpr size_t kStoredBytes = sizeof(Block);
  static constexpr int kStep = 4;  // Inputs between two prefetches.

  struct Weights {
    float scales[kPanelRows];
    uint8_t steps[kLength / kStep][kStep][kPanelRows];
  };

  struct Input {
    float numbers[kLength];
  };

  static void pack(const std::byte* stored, int /*count*/, int row, Weights& weights) {
    const auto& block = *reinterpret_cast<const Block*>(stored);
    weights.scales[row] = block.scale_float;
    STOKER_UNROLL for (int i = 0; i < kLength; ++i) weights.steps[i / kStep][i % kStep][row] = block.codes[i];
  }

  static float weight(const Weights& weights, int row, int i) {
    return weights.scales[row] * e4m3_to_float(weights.steps[i / kStep][i % kStep][row]);
  }

  static void convert(const float* numbers, int /*count*/, Input& input) { input = load<Input>(numbers); }

  template <int Tokens>
  static void accumulate(const Weights& weights, const Input* inputs, Floats (*sums)[kPanelVectors],
                         Prefetcher& prefetcher) {
    prefetcher.keep_up_with(weights.scales);
    Floats scales[kPanelVectors];
    for_outputs<1>([&](int, int vector) { scales[vector] = 256 * load(weights.scales + vector * kLanes); });
    for (int step = 0; step < kLength / kStep; ++step) {
      prefetcher.keep_up_with(weights.steps[step]);
      STOKER_UNROLL for (int index = 0; index < kStep; ++index) {
        for_outputs<Tokens>([&](int token, int vector) {
          sums[token][vector] =
              fma(load_shrunk_e4m3(&weights.steps[step][index][vector * kLanes]) * scales[vector],
                  splat(inputs[token].numbers[step * kStep + index]), sums[token][vector]);
        });
      }
    }
  }
};

#ifdef __AVX512BF16__

// Rounds activations to BF16, for an instruction that does two products per lane.
struct Bf16Format : FloatLayout<uint16_t, 2, uint16_t> {
  static float weight(const Weights& weights, int row, int i) { return bf16_to_float(weights.at(row, i)); }

  static void convert(const float* numbers, int count, Input& input) {
    const Floats high = count > kLanes ? load(numbers + kLanes, count - kLanes) : Floats{};
    store(input.numbers, _mm512_cvtne2ps_pbh(high, load(numbers, count)));
  }

  template <int Tokens>
  static void accumulate(const Weights& weights, const Input* inputs, Floats (*sums)[kPanelVectors],
                         Prefetcher& prefetcher) {
    for (int step = 0; step < kSteps; ++step) {
      prefetcher.keep_up_with(weights.steps[step]);
      for_outputs<Tokens>([&](int token, int vector) {
        const Ints pair = splat(load<int32_t>(inputs[token].numbers + 2 * step));
        sums[token][vector] = _mm512_dpbf16_ps(
            sums[token][vector], load<__m512bh>(weights.steps[step][vector * kLanes]), __m512bh(pair));
      });
    }
  }
};

#else

struct Bf16 {
  using Number = uint16_t;
  static constexpr int kPerStep = 2;
  static float to_float(uint16_t number) { return bf16_to_float(number); }
  static Floats widen(const uint16_t* numbers, int index) {
    return Floats(index == 0 ? load<Words>(numbers) << 16 : load<Words>(numbers) & 0xffff0000);
  }
};

using Bf16Format = WidenedFormat<Bf16>;

#endif

}  // namespace

WeightFormat float_format(DType type) {
  if (type == DType::kF8G64) return Product<Fp8Format<BlockF8G64>>::kFormat;
  if (type == DType::kF8G32) return Product<Fp8Format<BlockF8G32>>::kFormat;
  if (type == DType::kBF16) return Product<Bf16Format>::kFormat;
  return type == DType::kF16 ? Product<WidenedFormat<F16>>::kFormat : Product<WidenedFormat<F32>>::kFormat;
}

}  // namespace stoker::cpu::STOKER_ISA
