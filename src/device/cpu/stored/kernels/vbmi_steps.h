#pragma once

#include <array>

#include "device/cpu/stored/kernels/steps.h"

// Steps for the two types of Flash-Next's experts, where AVX-512 VBMI can look up 64 bytes at once. With the
// general steps, a core multiplies them more slowly than RAM delivers them.
#ifdef __AVX512VBMI__
namespace stoker::cpu::STOKER_ISA::stored {

using UnsignedDot = ByteDot<8>;

// Only the low six bits of an index count.
STOKER_INLINE Words permute_bytes(Words table, Words indices) {
  return Words(_mm512_permutexvar_epi8(__m512i(indices), __m512i(table)));
}

// A byte for each of a block's 64 points. So the jth vector of levels has the jth coordinates, and a lane's
// dot product stays within one group.
struct Iq3sStep {
  using Block = BlockIQ3_S;
  static constexpr int kLength = Block::kLength;
  static constexpr size_t kStoredBytes = sizeof(Block);
  static constexpr int kPoints = 512;

  struct alignas(kBytes) Input {
    int8_t codes[4][kBytes];
    int32_t corrections[kLanes];
    float scale;
  };

  static void convert(const float* numbers, Input& input) {
    int8_t plain[kLength];
    input.scale = quantize<kLength>(numbers, plain);
    for (int i = 0; i < kLength; ++i) input.codes[i % 4][i / 4] = plain[i];
    Ints sums{};
    for (const int8_t* codes : input.codes) sums += sums_of_quads(codes);
    store(input.corrections, sums * -Block::kZero);
  }

  template <int Tokens>
  static void accumulate(const std::byte* stored, const Input* const* inputs, RowSums* sums) {
    const auto& block = *reinterpret_cast<const Block*>(stored);
    const Words pairs[] = {look_up(kMagnitudes[0].data(), block), look_up(kMagnitudes[1].data(), block)};
    constexpr Words kSignsOfPoint = make_words([](int lane) { return 2 * lane * kEachByte + 0x01010000; });
    const auto signs = __m512i(permute_bytes(load_pieces<0, 16, 0, 16>(block.signs), kSignsOfPoint));

    Ints dots[Tokens];
    STOKER_UNROLL for (int token = 0; token < Tokens; ++token) dots[token] =
        load<Ints>(inputs[token]->corrections);
    STOKER_UNROLL for (int j = 0; j < 4; ++j) {
      const auto raised = __m512i((pairs[j / 2] >> j % 2 * 4 & 15 * kEachByte) | Block::kZero * kEachByte);
      const __mmask64 are_negative =
          _mm512_test_epi8_mask(signs, _mm512_set1_epi16(static_cast<int16_t>(0x1001 << j)));
      const auto codes =
          Words(_mm512_mask_sub_epi8(raised, are_negative, _mm512_set1_epi8(2 * Block::kZero), raised));
      STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
        dots[token] = UnsignedDot::add(dots[token], codes, load<Ints>(inputs[token]->codes[j]));
      }
    }
    constexpr Words kNibbleOfLane = make_words([](int lane) { return lane / 2 * 4; });
    const Words nibbles = (load<uint32_t>(block.scales) + Words{}) >> kNibbleOfLane & 15;
    const Floats scales = to_floats(Ints(2 * nibbles + 1)) * splat_half(block.super_scale());
    STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
      sums[token][0] = fma(to_floats(dots[token]), scales * inputs[token]->scale, sums[token][0]);
    }
  }

 private:
  // Of each point's first two coordinates, and then of its last two.
  alignas(kBytes) static constexpr auto kMagnitudes = [] {
    std::array<std::array<uint8_t, kPoints>, 2> tables{};
    for (int point = 0; point < kPoints; ++point) {
      for (int i = 0; i < 4; ++i) tables[i / 2][point] |= iq3_magnitude(point, i) << i % 2 * 4;
    }
    return tables;
  }();

  template <int Entries = kPoints>
  STOKER_INLINE static Words look_up(const uint8_t* table, const Block& block) {
    const auto low = load<Words>(block.points_low);
    const __mmask64 are_upper = Entries == kPoints
                                    ? load<uint64_t>(block.points_high)
                                    : _mm512_movepi8_mask(__m512i(Entries == 256 ? low : low + low));
    if constexpr (Entries == 2 * kBytes) {
      return Words(_mm512_mask_permutexvar_epi8(__m512i(permute_bytes(load<Words>(table), low)), are_upper,
                                                __m512i(low), load<__m512i>(table + kBytes)));
    } else {
      return Words(_mm512_mask_blend_epi8(are_upper, __m512i(look_up<Entries / 2>(table, block)),
                                          __m512i(look_up<Entries / 2>(table + Entries / 2, block))));
    }
  }
};

// Four blocks, one in each piece of a vector. Both halves of a block add to the same lanes.
struct Iq4nlStep {
  using Block = BlockIQ4_NL;
  static constexpr int kBlocks = 4;
  static constexpr int kLength = kBlocks * Block::kLength;
  static constexpr size_t kStoredBytes = kBlocks * sizeof(Block);
  static constexpr int kOffset = kLevelOffset<Block>;

  struct alignas(kBytes) Input {
    int8_t codes[2][kBytes];
    int32_t corrections[kLanes];
    float scales[kLanes];
  };

  static void convert(const float* numbers, Input& input) {
    for (int block = 0; block < kBlocks; ++block) {
      Piece halves[2];
      const float scale =
          quantize<Block::kLength>(numbers + block * Block::kLength, reinterpret_cast<int8_t*>(halves));
      for (int half = 0; half < 2; ++half) store(input.codes[half] + block * sizeof(Piece), halves[half]);
      for (int lane = 0; lane < kLanes / kBlocks; ++lane)
        input.scales[block * kLanes / kBlocks + lane] = scale;
    }
    store(input.corrections, (sums_of_quads(input.codes[0]) + sums_of_quads(input.codes[1])) * -kOffset);
  }

  template <int Tokens>
  static void accumulate(const std::byte* stored, const Input* const* inputs, RowSums* sums) {
    constexpr int kStride = sizeof(Block);
    const Words codes =
        load_pieces<0, kStride, 2 * kStride, 3 * kStride>(reinterpret_cast<const Block*>(stored)->codes);
    const Words table = repeat(load<Piece>(kLevelTable<Block, kOffset>.data()));
    const Words levels[] = {permute_bytes(table, codes), permute_bytes(table, codes >> 4)};
    constexpr Words kScaleOfLane =
        make_words([](int pair) { return pair % 8 / 2 * kStride * kEachByte + 0x01000100; });
    const Words halves = permute_bytes(load<Words>(stored), kScaleOfLane);
    const Floats scales = from_halves(load<Halves>(&halves));
    STOKER_UNROLL for (int token = 0; token < Tokens; ++token) {
      const Input& input = *inputs[token];
      Ints dots = load<Ints>(input.corrections);
      STOKER_UNROLL for (int half = 0; half < 2; ++half) dots =
          UnsignedDot::add(dots, levels[half], load<Ints>(input.codes[half]));
      sums[token][0] = fma(to_floats(dots), scales * load(input.scales), sums[token][0]);
    }
  }
};

}  // namespace stoker::cpu::STOKER_ISA::stored
#endif
