#pragma once

#include <array>

#include "device/cpu/kernels/levels.h"
#include "device/cpu/stored/kernels/bytes.h"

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

// These types come as signed levels, less 128 where they have a zero point. The others come with
// kLevelOffset.
template <typename Block>
constexpr bool kComesSigned = kLevelBits<Block> == 8;

template <typename Block, typename... Candidates>
constexpr bool kIsOneOf = (std::is_same_v<Block, Candidates> || ...);

// Which of a block's numbers `codes` puts at a place. Three types are read as if they lay in runs of 16
// bytes, since moving the activations once costs less than moving every row's weights.
template <typename Block>
constexpr int number_at(int place) {
  if constexpr (kIsOneOf<Block, BlockQ1_0, BlockQ2_0>) return place % 16 * (8 / Block::kBits) + place / 16;
  if constexpr (kIsOneOf<Block, BlockNVFP4>) return (place & ~24) | (place & 8) << 1 | (place & 16) >> 1;
  return place;
}

template <int First, typename Block>
STOKER_INLINE Words codes(const Block* blocks) {
  if constexpr (kIsOneOf<Block, BlockQ2_0, BlockQ4_0, BlockQ4_1, BlockInt4G32, BlockInt4G128>) {
    return fields<First, Block::kBits, 16>(blocks, blocks->codes);
  } else if constexpr (kIsOneOf<Block, BlockInt8G32, BlockInt8G128>) {
    return fields<First, 8, 32>(blocks, blocks->codes) ^ 128 * kEachByte;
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
  } else {
    static_assert(Block::kLookup);
    constexpr int kOffset = kComesSigned<Block> ? 0 : kLevelOffset<Block>;
    return look_up_bytes(kLevelTable<Block, kOffset>.data(),
                         fields<First, Block::kBits, 16>(blocks, blocks->codes));
  }
}

// By the byte that FP4 has for a scale. The smallest of MXFP4 would only make slow subnormal numbers.
template <typename Block>
constexpr auto kByteScales = [] {
  std::array<float, 256> scales{};
  for (int bits = 0; bits < 256; ++bits) {
    Block block{};
    if constexpr (kIsOneOf<Block, BlockNVFP4>) {
      block.scales_e4m3[0] = bits;
    } else {
      block.scale_e8m0 = bits;
    }
    scales[bits] = bits == 0 ? 0 : block.float_scale(0);
  }
  return scales;
}();

// What each activation adds to the sum of an IntegerBlock, beside its product with what `codes` gives.
template <typename Block>
STOKER_INLINE float zero_term(const Block& block) {
  return block.float_scale(0) * ((kComesSigned<Block> ? 128 : 0) - block.zero());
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
