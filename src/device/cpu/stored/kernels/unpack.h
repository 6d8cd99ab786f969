#pragma once

#include <array>

#include "device/cpu/stored/kernels/bytes.h"
#include "formats/blocks.h"

// The accessors of formats/blocks.h, a vector at a time. `First` counts numbers from the start of `blocks`,
// and a vector may reach from one short block into the next.
namespace stoker::cpu::STOKER_ISA::stored {

// packed_field<Bits, Run> of `member` of the first block, moved up to bit `To` of each byte.
template <int First, int Bits, int Run, int To = 0, typename Block>
STOKER_INLINE Words fields(const Block* /*blocks*/, const void* member) {
  constexpr auto kOffset = [](int piece) -> int {
    const int i = (First + 16 * piece) % Block::kLength;
    return (First + 16 * piece) / Block::kLength * sizeof(Block) + i / Run / (8 / Bits) * Run + i % Run;
  };
  constexpr auto kLowestBit = [](int lane) { return (First + 4 * lane) / Run % (8 / Bits) * Bits; };
  constexpr Words kDistances =
      make_words([=](int lane) { return std::max(kLowestBit(lane) - To, To - kLowestBit(lane)); });
  const Words words =
      load_pieces<kOffset(0), kOffset(1), kOffset(2), kOffset(3)>(static_cast<const uint8_t*>(member));
  return (kLowestBit(0) < To ? words << kDistances : words >> kDistances) & kEachByte * ((1 << Bits) - 1)
                                                                                << To;
}

// All ones in each byte whose packed_field<1, 1> is set.
template <int First, typename Block>
STOKER_INLINE Words flags(const Block* /*blocks*/, const uint8_t* member) {
  constexpr auto kOffset = [](int piece) -> int {
    const int number = First + 16 * piece;
    return number / Block::kLength * sizeof(Block) + number % Block::kLength / 128 * 16;
  };
  constexpr Words kIndices =
      make_words([](int lane) { return (First + 4 * lane) % Block::kLength % 128 / 8 * kEachByte; });
  constexpr Words kBits = make_words([](int lane) { return 0x08040201U << lane % 2 * 4; });
  const Words tables = load_pieces<kOffset(0), kOffset(1), kOffset(2), kOffset(3)>(member);
  return Words(Bytes(shuffle(tables, kIndices) & kBits) == Bytes(kBits));
}

constexpr auto kIq4Levels = [] {
  std::array<int8_t, 16> levels{};
  for (int code = 0; code < 16; ++code) levels[code] = iq4_level(code);
  return levels;
}();

constexpr auto kIq3Points = [] {
  std::array<uint32_t, 512> points{};
  for (int i = 0; i < 4 * 512; ++i) points[i / 4] |= iq3_magnitude(i / 4, i % 4) << i % 4 * 8;
  return points;
}();

// These types come as signed levels. The others come as codes, and kZero is taken off later.
template <typename Block>
constexpr bool kComesSigned = Block::kLookup || Block::kBits == 8;

template <typename Block, typename... Candidates>
constexpr bool kIsOneOf = (std::is_same_v<Block, Candidates> || ...);

template <int First, typename Block>
STOKER_INLINE Words codes(const Block* blocks) {
  if constexpr (kIsOneOf<Block, BlockQ4_0, BlockQ4_1>) {
    return fields<First, 4, 16>(blocks, blocks->codes);
  } else if constexpr (kIsOneOf<Block, BlockQ5_0, BlockQ5_1>) {
    return fields<First, 4, 16>(blocks, blocks->low) | (flags<First>(blocks, blocks->high) & 16 * kEachByte);
  } else if constexpr (kIsOneOf<Block, BlockQ8_0>) {
    return fields<First, 8, 32>(blocks, blocks->levels);
  } else if constexpr (kIsOneOf<Block, BlockQ2_K>) {
    return fields<First, 2, 32>(blocks, blocks->codes);
  } else if constexpr (kIsOneOf<Block, BlockQ3_K>) {
    return fields<First, 2, 32>(blocks, blocks->low) | fields<First, 1, 32, 2>(blocks, blocks->high);
  } else if constexpr (kIsOneOf<Block, BlockQ4_K>) {
    return fields<First, 4, 32>(blocks, blocks->codes);
  } else if constexpr (kIsOneOf<Block, BlockQ5_K>) {
    return fields<First, 4, 32>(blocks, blocks->low) | fields<First, 1, 32, 4>(blocks, blocks->high);
  } else if constexpr (kIsOneOf<Block, BlockQ6_K>) {
    return fields<First, 4, 64>(blocks, blocks->low) | fields<First, 2, 32, 4>(blocks, blocks->high);
  } else if constexpr (kIsOneOf<Block, BlockIQ4_NL, BlockIQ4_XS>) {
    return shuffle(repeat(load<Piece>(&kIq4Levels)), fields<First, 4, 16>(blocks, blocks->codes));
  } else {
    static_assert(kIsOneOf<Block, BlockIQ3_S>);
    const auto magnitudes = Bytes(make_words([&](int lane) {
      const int quad = First / 4 + lane;
      return kIq3Points[blocks->points_low[quad] | packed_field<1, 1>(blocks->points_high, quad) << 8];
    }));
    const auto negative = Bytes(flags<First>(blocks, blocks->signs));
    return Words((magnitudes ^ negative) - negative + int8_t{Block::kZero});
  }
}

// A signed byte for each group of a long block. Spare bytes hold anything.
struct GroupFactors {
  Piece scales;
  Piece mins;
};

template <typename Block>
STOKER_INLINE GroupFactors group_factors(const Block& block) {
  using PieceBytes [[gnu::vector_size(16)]] = int8_t;
  constexpr uint32_t kNibbles = 15 * kEachByte;
  constexpr uint32_t kTopPairs = 48 * kEachByte;
  if constexpr (kIsOneOf<Block, BlockQ4_K, BlockQ5_K>) {
    const auto words = load<Piece>(&block.groups);
    const Piece low = __builtin_shufflevector(words, words, 0, 2, 1, 2) >> Piece{0, 0, 0, 4};
    const Piece high = __builtin_shufflevector(words, words, 0, 0, 1, 1) >> 2;
    const Piece both = (low & Piece{63 * kEachByte, kNibbles, 63 * kEachByte, kNibbles}) |
                       (high & Piece{0, kTopPairs, 0, kTopPairs});
    return {both, __builtin_shufflevector(both, both, 2, 3, 2, 3)};
  } else if constexpr (kIsOneOf<Block, BlockQ2_K>) {
    const auto words = load<Piece>(block.scales_and_mins);
    return {words & kNibbles, words >> 4 & kNibbles};
  } else if constexpr (kIsOneOf<Block, BlockQ3_K>) {
    const auto words = load<Piece>(block.low + 60);  // From scales_low on, it would leave the block.
    const Piece low = __builtin_shufflevector(words, words, 1, 2, 1, 2) >> Piece{0, 0, 4, 4};
    const Piece high = __builtin_shufflevector(words, words, 3, 3, 3, 3) >> Piece{0, 2, 4, 6} << 4;
    return {Piece(PieceBytes((low & kNibbles) | (high & kTopPairs)) - 32), Piece{}};
  } else if constexpr (kIsOneOf<Block, BlockQ6_K>) {
    return {load<Piece>(block.scales), Piece{}};
  } else {
    PieceBytes scales{};
    STOKER_UNROLL for (int i = 0; i < Block::kLength / Block::kGroup; ++i) scales[i] = block.scale(i);
    return {Piece(scales), Piece{}};
  }
}

}  // namespace stoker::cpu::STOKER_ISA::stored
