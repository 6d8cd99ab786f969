#pragma once

#include "base/arithmetic.h"
#include "device/cpu/stored/kernels/unpack.h"

// One step along a stored row, for each kind of type. The lanes of a vector hold parts of one dot product.
//
// A Step has:
//   kLength, kStoredBytes
//   Input                                 one token's activations; no larger than they are as floats
//   convert(numbers[kLength], Input&)
//   accumulate<Tokens>(stored, Input*[Tokens], RowSums[Tokens])
namespace stoker::cpu::STOKER_ISA::stored {

// Two, so that an addition need not wait for the one before.
using RowSums = Floats[2];

STOKER_INLINE Floats splat_half(uint16_t half) { return from_halves(half + Halves{}); }

// Rounds `Length` numbers to bytes, and returns the scale.
template <int Length>
STOKER_INLINE float quantize(const float* numbers, int8_t* codes) {
  Floats magnitudes{};
  for (int i = 0; i < Length; i += kLanes) magnitudes = max(abs(load(numbers + i)), magnitudes);
  const float largest = largest_lane(magnitudes);
  const float inverse = largest > 1e-30F ? 127 / largest : 0;
  for (int i = 0; i < Length; i += kLanes) store_bytes(codes + i, round_to_ints(load(numbers + i) * inverse));
  return largest / 127;
}

// One block of 256. The groups' scales are applied as integers, and the block's once.
template <typename Block>
struct LongBlockStep {
  static constexpr int kLength = Block::kLength;
  static constexpr size_t kStoredBytes = sizeof(Block);
  static constexpr int kGroups = kLength / Block::kGroup;

  struct alignas(kBytes) Input {
    int8_t codes[kLength];
    float corrections[std::max(kGroups, kLanes)];  // What a group loses per unit of its minimum or its scale.
    float scale;
  };

  static void convert(const float* numbers, Input& input) {
    input.scale = quantize<kLength>(numbers, input.codes);
    for (int group = 0; group < kGroups; ++group) {
      Ints sums{};
      for (int i = 0; i < Block::kGroup; i += kLanes)
        sums += load_bytes(input.codes + group * Block::kGroup + i);
      input.corrections[group] = sum_of_lanes(sums) * (Block::kHasMin ? -1 : -Block::kZero) * input.scale;
    }
  }

  template <int Tokens>
  static void accumulate(const std::byte* stored, const Input* const* inputs, RowSums* sums) {
    const auto* block = reinterpret_cast<const Block*>(stored);
    const GroupFactors factors = group_factors(*block);
    const Words scale_table = repeat(factors.scales);
    Ints dots[Tokens] = {};
    for_byte_vectors<kLength>([&]<int First>() STOKER_INLINE_LAMBDA {
      const Words weights = codes<First>(block);
      const Shorts scales = spread<First>(scale_table);
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        const auto activations = load<Words>(inputs[token]->codes + First);
        dots[token] =
            add_products(dots[token], multiply_bytes<kComesSigned<Block>>(weights, activations), scales);
      }
    });
    const Floats scale = splat_half(block->super_scale());
    STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
      sums[token][0] = fma(to_floats(dots[token]), scale * inputs[token]->scale, sums[token][0]);
    }
    if constexpr (!kComesSigned<Block>) {
      const Piece bytes = Block::kHasMin ? factors.mins : factors.scales;
      const Floats unit = Block::kHasMin ? splat_half(block->super_min()) : scale;
      STOKER_UNROLL for (int group = 0; group < kGroups; group += kLanes) {
        const Floats amounts = to_floats(load_bytes(reinterpret_cast<const int8_t*>(&bytes) + group)) * unit;
        STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
          sums[token][1] = fma(amounts, load(inputs[token]->corrections + group), sums[token][1]);
        }
      }
    }
  }

 private:
  // The scale of each pair of weights. Only types without minimums have negative ones.
  template <int First>
  static Shorts spread(Words scale_table) {
    // Only portable code is this narrow, and its shuffle is slow.
    if constexpr (kBytes == sizeof(Piece))
      return int16_t{Bytes(scale_table)[First / Block::kGroup]} + Shorts{};
    constexpr Words kGroupOfByte =
        make_words([](int lane) { return (First + 4 * lane) / Block::kGroup * kEachByte; });
    if constexpr (Block::kHasMin) return Shorts(shuffle(scale_table, kGroupOfByte | 0x80008000));
    return Shorts(shuffle(scale_table, kGroupOfByte)) >> 8;
  }
};

// Adds the products of four weights and four activations to each lane.
template <typename Block>
STOKER_INLINE Ints add_quads(Ints start, Words weights, Words activations) {
  return add_products(start, multiply_bytes<kComesSigned<Block>>(weights, activations), 1 + Shorts{});
}

STOKER_INLINE Ints sums_of_quads(const int8_t* codes) {
  return add_quads<BlockQ4_0>(Ints{}, kEachByte + Words{}, load<Words>(codes));
}

// One block of 64 or 128, whose activations share a scale.
template <typename Block>
struct MiddleBlockStep {
  static constexpr int kLength = Block::kLength;
  static constexpr size_t kStoredBytes = sizeof(Block);
  static constexpr bool kIsOneGroup = Block::kGroup == kLength;

  struct alignas(kBytes) Input {
    int8_t codes[kLength];
    // Sums of the codes that meet in a lane: times the scale for types with a zero point, else times the
    // offset.
    std::conditional_t<Block::kHasMin, float, int32_t> corrections[kIsOneGroup ? kLanes : kLength / 4];
    float scale;
  };

  static void convert(const float* numbers, Input& input) {
    int8_t plain[kLength];
    input.scale = quantize<kLength>(numbers, plain);
    STOKER_UNROLL for (int i = 0; i < kLength; ++i) input.codes[i] = plain[number_at<Block>(i)];
    Ints sums{};
    for (int i = 0; i < kLength; i += kBytes) {
      sums = (kIsOneGroup ? sums : Ints{}) + sums_of_quads(input.codes + i);
      if constexpr (Block::kHasMin) {
        store(input.corrections, to_floats(sums) * input.scale);
      } else {
        store(input.corrections + (kIsOneGroup ? 0 : i / 4), sums * -kLevelOffset<Block>);
      }
    }
  }

  template <int Tokens>
  static void accumulate(const std::byte* stored, const Input* const* inputs, RowSums* sums) {
    const auto* block = reinterpret_cast<const Block*>(stored);
    Ints dots[Tokens] = {};
    for_byte_vectors<kLength>([&]<int First>() STOKER_INLINE_LAMBDA {
      const Words weights = codes<First>(block);
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        const Input& input = *inputs[token];
        if constexpr (!Block::kHasMin && (First == 0 || !kIsOneGroup))
          dots[token] = load<Ints>(input.corrections + First / 4);
        dots[token] = add_quads<Block>(dots[token], weights, load<Words>(input.codes + First));
        if constexpr (!kIsOneGroup || First + kBytes == kLength) {
          Floats& sum = sums[token][kIsOneGroup ? 0 : First / kBytes % 2];
          sum = fma(to_floats(dots[token]), scales<First>(*block) * input.scale, sum);
        }
      }
    });
    if constexpr (Block::kHasMin) {
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        sums[token][1] = fma(splat(zero_term(*block)), load(inputs[token]->corrections), sums[token][1]);
      }
    }
  }

 private:
  template <int First>
  static Floats scales(const Block& block) {
    if constexpr (HasHalfScale<Block>) {
      return splat_half(block.super_scale());
    } else if constexpr (kIsOneGroup) {
      return splat(block.float_scale(0));
    } else {
      constexpr Words kGroups =
          make_words([](int lane) { return number_at<Block>(First + 4 * lane) / Block::kGroup; });
      const auto of_group = [&](int group) { return splat(kByteScales<Block>[block.scales_e4m3[group]]); };
      Floats result = of_group(First / 32 * 2);
      constexpr int kEnd = divide_up(First + kBytes, 32) * 2;
      STOKER_UNROLL for (int group = First / 32 * 2 + 1; group < kEnd; ++group) {
        result = Ints(kGroups) == group ? of_group(group) : result;
      }
      return result;
    }
  }
};

// Two blocks of 32, which fill the widest vector. Each lane is scaled as a float.
template <typename Block>
struct ShortBlockStep {
  static constexpr int kLength = 2 * Block::kLength;
  static constexpr size_t kStoredBytes = 2 * sizeof(Block);
  static constexpr int kQuads = kLength / 4;
  static constexpr bool kCorrects = Block::kHasMin || !kComesSigned<Block>;

  struct alignas(kBytes) Input {
    int8_t codes[kLength];
    float scales[kQuads];
    // The sum of four codes: times the scale for types with a minimum, else times the offset.
    std::conditional_t<Block::kHasMin, float, int32_t> corrections[kCorrects ? kQuads : 1];
  };

  static void convert(const float* numbers, Input& input) {
    for (int first = 0; first < kLength; first += Block::kLength) {
      const float scale = quantize<Block::kLength>(numbers + first, input.codes + first);
      for (int i = first; i < first + Block::kLength; i += 4) input.scales[i / 4] = scale;
    }
    if constexpr (kCorrects) {
      for (int i = 0; i < kLength; i += kBytes) {
        const Ints sums = sums_of_quads(input.codes + i);
        if constexpr (Block::kHasMin) {
          store(input.corrections + i / 4, to_floats(sums) * load(input.scales + i / 4));
        } else {
          store(input.corrections + i / 4, sums * -kLevelOffset<Block>);
        }
      }
    }
  }

  template <int Tokens>
  static void accumulate(const std::byte* stored, const Input* const* inputs, RowSums* sums) {
    const auto* blocks = reinterpret_cast<const Block*>(stored);
    for_byte_vectors<kLength>([&]<int First>() STOKER_INLINE_LAMBDA {
      const Block& first = blocks[First / Block::kLength];
      const Block& last = blocks[(First + kBytes - 1) / Block::kLength];
      const Words weights = codes<First>(blocks);
      const Floats scales = by_block(scale_of(first), scale_of(last));
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        const Input& input = *inputs[token];
        Floats& sum = sums[token][First / kBytes % 2];
        Ints start{};
        if constexpr (Block::kHasMin) {
          sum = fma(by_block(minimum_of(first), minimum_of(last)), load(input.corrections + First / 4), sum);
        } else if constexpr (!kComesSigned<Block>) {
          start = load<Ints>(input.corrections + First / 4);
        }
        const Ints dots = add_quads<Block>(start, weights, load<Words>(input.codes + First));
        sum = fma(to_floats(dots), scales * load(input.scales + First / 4), sum);
      }
    });
  }

 private:
  static auto scale_of(const Block& block) {
    if constexpr (HasHalfScale<Block>) {
      return block.super_scale();
    } else if constexpr (Block::kHasMin) {
      return block.float_scale(0);
    } else {
      return kByteScales<Block>[block.scale_e8m0];
    }
  }

  static auto minimum_of(const Block& block) {
    if constexpr (HasHalfScale<Block>) {
      return block.super_min();
    } else {
      return zero_term(block);
    }
  }

  static Floats by_block(float first, float last) {
    if constexpr (kBytes <= Block::kLength) return splat(first);
    return lane_numbers() < kLanes / 2 ? splat(first) : splat(last);
  }

  static Floats by_block(uint16_t first, uint16_t last) {
    if constexpr (kBytes <= Block::kLength) return splat_half(first);
    return from_halves(__builtin_convertvector(lane_numbers() < kLanes / 2, Halves) ? first + Halves{}
                                                                                    : last + Halves{});
  }
};

template <typename Block>
struct Fp8Step {
  static constexpr int kLength = Block::kLength;
  static constexpr size_t kStoredBytes = sizeof(Block);

  struct Input {
    float numbers[kLength];
  };

  static void convert(const float* numbers, Input& input) { input = load<Input>(numbers); }

  template <int Tokens>
  static void accumulate(const std::byte* stored, const Input* const* inputs, RowSums* sums) {
    const auto& block = *reinterpret_cast<const Block*>(stored);
    const Floats scale = splat(256 * block.scale_float);
    STOKER_UNROLL for (int i = 0; i < kLength; i += kLanes) {
      const Floats weights = load_shrunk_e4m3(block.codes + i) * scale;
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        Floats& sum = sums[token][i / kLanes % 2];
        sum = fma(weights, load(inputs[token]->numbers + i), sum);
      }
    }
  }
};

template <DType Type>
struct FloatStep {
  static constexpr int kLength = 4 * kLanes;
  static constexpr size_t kStoredBytes = kLength * (Type == DType::kF32 ? 4 : 2);

  struct Input {
    float numbers[kLength];  // For BF16, the even ones of each two vectors come first.
  };

  static void convert(const float* numbers, Input& input) {
    for (int i = 0; i < kLength; i += 2 * kLanes) {
      for (int j = 0; j < 2 * kLanes; ++j) {
        input.numbers[i + (Type == DType::kBF16 ? j % 2 * kLanes + j / 2 : j)] = numbers[i + j];
      }
    }
  }

  template <int Tokens>
  static void accumulate(const std::byte* stored, const Input* const* inputs, RowSums* sums) {
    STOKER_UNROLL for (int vector = 0; vector < kLength / kLanes; ++vector) {
      const Floats weights = widen(stored, vector);
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        Floats& sum = sums[token][vector % 2];
        sum = fma(weights, load(inputs[token]->numbers + vector * kLanes), sum);
      }
    }
  }

 private:
  static Floats widen(const std::byte* stored, int vector) {
    if constexpr (Type == DType::kF32) return load(stored + vector * kBytes);
    if constexpr (Type == DType::kF16) return from_halves(load<Halves>(stored + vector * sizeof(Halves)));
    const auto pairs = load<Words>(stored + vector / 2 * kBytes);
    return Floats(vector % 2 == 0 ? pairs << 16 : pairs & 0xffff0000);
  }
};

}  // namespace stoker::cpu::STOKER_ISA::stored
