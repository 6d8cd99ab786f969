#pragma once

#include "device/cuda/kernels/strip.cuh"

// Strips of integer codes. Each lane has the codes of exactly the weights that it hands to the tensor cores.
//
// A byte c, read as a BF16 number, is exactly c * 2^-133 (a subnormal or in the first binade). So one fused
// multiply-add makes weights of two codes, at about three instructions for the pair. Its slope and intercept,
// in the halves of a word, are called a line.
namespace stoker::cuda {

template <typename Block>
struct IntegerCodes {
  // IQ3_S has only odd codes, so their lowest bit is not stored.
  static constexpr bool kOddLevels = std::is_same_v<Block, BlockIQ3_S>;
  static constexpr bool kLookup = Block::kLookup && Block::kBits == 4;
  static constexpr int kBits = Block::kBits - kOddLevels;
  static constexpr int kLowBits = kBits == 8 ? 8 : kBits >= 4 ? 4 : kBits >= 2 ? 2 : 1;
  static constexpr int kHighBits = kBits - kLowBits;

  // A level is kSlope * byte - kZero.
  static constexpr int kSlope = kLookup ? 1 : Block::level(1) - Block::level(0);
  static constexpr int kZero = kLookup ? 128 : -Block::level(0);

  // Codes of one, two or four bits lie so that one mask leaves a pair in the two halves of a word. Those of
  // the lower row are not shifted down, so they read as 16 times their value.
  static constexpr bool kInPairs = kBits < 8 && kHighBits == 0 && !kLookup;

  // A run is a lane's four weights of one row in one step: run = 2 * step + (row >= 8). Otherwise, a plane of
  // `bits` bits a code keeps a run in the four bytes of a word, so that one mask frees them all.
  static constexpr int word_of(int run, int bits) { return run * bits / 8; }
  static constexpr int shift_of(int run, int bits, int member = 0) {
    if (kInPairs) return member % 2 * 16 + member / 2 * 8 + run % 2 * 4 + run / 2 * bits % 4;
    return kLookup ? run % 2 * 16 + member * 4 : run * bits % 8 + member * 8;
  }

  // Past the edges come other codes of the matrix, whose scales are zero. Without a branch, all loads
  // overlap.
  __device__ void take(const StoredStrip<Block>& stored, int lane) {
#pragma unroll
    for (int run = 0; run < 2 * kStepsPerPanel; ++run) {
#pragma unroll
      for (int member = 0; member < 4; ++member) {
        const FragmentPlace place(lane, run / 2, run % 2 + member / 2 * 2, member % 2);
        const Block* block = stored.nearest_block(place.row, run / 2 * 16);
        const uint32_t code = block->code(stored.index(place.input)) >> (kOddLevels ? 1 : 0);
        words.at[word_of(run, kLowBits)] |= (code & ((1 << kLowBits) - 1)) << shift_of(run, kLowBits, member);
        if constexpr (kHighBits > 0) {
          words.at[2 * kLowBits + word_of(run, kHighBits)] |= code >> kLowBits
                                                                          << shift_of(run, kHighBits, member);
        }
      }
    }
  }

  // Each in the low byte of its BF16 number.
  __device__ Fragment of_step(int step) const {
    if constexpr (kOddLevels) {
      // With the missing bit in place, every code reads as 8 times its value.
      const uint32_t word = words.at[word_of(2 * step, kBits)];
      const auto pair = [](uint32_t moved) { return (moved & 0x00f000f0) | 0x00080008; };
      return {pair(word << 4), pair(word), pair(word >> 4), pair(word >> 8)};
    } else if constexpr (kInPairs) {
      constexpr uint32_t kUpper = 0x00010001 * ((1 << kBits) - 1);
      const uint32_t near = words.at[word_of(2 * step, kBits)] >> shift_of(2 * step, kBits);
      const uint32_t far = words.at[word_of(2 * step, kBits)] >> shift_of(2 * step, kBits, 2);
      return {near & kUpper, near & kUpper << 4, far & kUpper, far & kUpper << 4};
    } else {
      const uint32_t upper = bytes_of(2 * step);
      const uint32_t lower = bytes_of(2 * step + 1);
      return {__byte_perm(upper, 0, 0x4140), __byte_perm(lower, 0, 0x4140), __byte_perm(upper, 0, 0x4342),
              __byte_perm(lower, 0, 0x4342)};
    }
  }

  __device__ uint32_t bytes_of(int run) const {
    const uint32_t low = words.at[word_of(run, kLowBits)] >> shift_of(run, kLowBits);
    if constexpr (kLookup) return look_up(low);
    uint32_t codes = low & (0x01010101U * ((1U << kLowBits) - 1));
    if constexpr (kHighBits > 0) {
      const uint32_t high = words.at[2 * kLowBits + word_of(run, kHighBits)];
      const int move = kLowBits - shift_of(run, kHighBits);
      codes |=
          (move >= 0 ? high << move : high >> -move) & (0x01010101U * ((1U << kHighBits) - 1) << kLowBits);
    }
    return codes;
  }

  static constexpr uint32_t level_table(int word) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) bytes |= static_cast<uint32_t>(iq4_level(4 * word + i) + 128) << (8 * i);
    return bytes;
  }

  __device__ static uint32_t look_up(uint32_t nibbles) {
    constexpr uint32_t kTable[] = {level_table(0), level_table(1), level_table(2), level_table(3)};
    const uint32_t below = __byte_perm(kTable[0], kTable[1], nibbles & 0x7777);
    const uint32_t above = __byte_perm(kTable[2], kTable[3], nibbles & 0x7777);
    return __byte_perm(below, above, 0x3210 | ((nibbles & 0x8888) >> 1));
  }

  // For weights of scale * level - offset.
  __device__ static uint32_t line(float scale, float offset, bool is_lower_row) {
    const float raise = kOddLevels ? 0x1p97F : kInPairs && is_lower_row ? 0x1p96F : 0x1p100F;
    return bf16_pair(scale * (kSlope * raise), (kZero == 0 ? offset : scale * kZero) * (-1 / kLateFactor));
  }

  LaneWords<2 * kBits> words;
};

// The scales of GGUF's blocks stay the file's own: a half for the block, and a byte for each group in it.
template <typename Block>
struct HalfScales {
  using Share = ScaleShare<Block::kGroup>;
  static constexpr bool kHasGroupScales = Block::kLength > Block::kGroup;
  static constexpr int kFields = Block::kHasMin ? 2 : 1;  // Scale, then minimum.

  using Supers = Vector<uint16_t, 2 * kFields>;
  using Groups = Vector<int8_t, 2 * Share::kLaneGroups * kFields>;  // [lane]

  static constexpr int kGroupOffset = (kHasGroupScales ? kQuads : Share::kPlaces) * sizeof(Supers);
  static constexpr int kBytes = kGroupOffset + (kHasGroupScales ? kWarpSize * sizeof(Groups) : 0);

  static constexpr int super_index(int lane) { return kHasGroupScales ? lane / 4 : Share::place(lane); }

  __device__ static void pack(const StoredStrip<Block>& stored, std::byte* scales, int lane) {
    Supers supers{};
    Groups groups{};
    for (int i = 0; i < 2 * Share::kLaneGroups; ++i) {
      const int half = i / Share::kLaneGroups;
      const int input = Share::first_input(lane, i % Share::kLaneGroups);
      const Block* block = stored.block(half * 8 + lane / 4, input);
      if (block == nullptr) continue;
      supers.at[half * kFields] = block->super_scale();
      groups.at[i * kFields] = block->scale(stored.group(input));
      if constexpr (Block::kHasMin) {
        supers.at[half * kFields + 1] = block->super_min();
        groups.at[i * kFields + 1] = block->min(stored.group(input));
      }
    }
    reinterpret_cast<Supers*>(scales)[super_index(lane)] = supers;
    if constexpr (kHasGroupScales) reinterpret_cast<Groups*>(scales + kGroupOffset)[lane] = groups;
  }

  __device__ static void load_lines(const std::byte* scales, int lane, uint32_t* lines) {
    const Supers supers = reinterpret_cast<const Supers*>(scales)[super_index(lane)];
    Groups groups{};
    if constexpr (kHasGroupScales) groups = reinterpret_cast<const Groups*>(scales + kGroupOffset)[lane];
#pragma unroll
    for (int i = 0; i < 2 * Share::kLaneGroups; ++i) {
      const int half = i / Share::kLaneGroups;
      const auto field = [&](int index, int plain_factor) {
        return from_half(supers.at[half * kFields + index]) *
               (kHasGroupScales ? groups.at[i * kFields + index] : plain_factor);
      };
      float offset = 0;
      if constexpr (Block::kHasMin) offset = field(1, Block{}.min(0));
      lines[i] = IntegerCodes<Block>::line(field(0, 1), offset, half == 1);
    }
  }
};

// A float and a zero point take as much room as the line that they give.
template <typename Block>
struct StoredLines {
  using Share = ScaleShare<Block::kGroup>;
  static constexpr int kBytes = Share::kPlaces * sizeof(uint2);

  __device__ static void pack(const StoredStrip<Block>& stored, std::byte* scales, int lane) {
    const auto line = [&](int half) -> uint32_t {
      const Block* block = stored.block(half * 8 + lane / 4, Share::first_input(lane, 0));
      if (block == nullptr) return 0;
      // From the rounded scale, so that the zero point stays where it is.
      const float scale = __bfloat162float(__float2bfloat16(block->float_scale(0)));
      return IntegerCodes<Block>::line(scale, scale * block->zero(), half == 1);
    };
    reinterpret_cast<uint2*>(scales)[Share::place(lane)] = {line(0), line(1)};
  }

  __device__ static void load_lines(const std::byte* scales, int lane, uint32_t* lines) {
    const uint2 stored = reinterpret_cast<const uint2*>(scales)[Share::place(lane)];
    lines[0] = stored.x;
    lines[1] = stored.y;
  }
};

template <typename Block>
class IntegerStrip : public PlainStrip {
  using Codes = IntegerCodes<Block>;
  using Scales = std::conditional_t<HasHalfScale<Block>, HalfScales<Block>, StoredLines<Block>>;
  using Share = ScaleShare<Block::kGroup>;

 public:
  static constexpr int kScalesOffset = decltype(Codes::words)::kBytes;
  static constexpr int kBytes = kScalesOffset + Scales::kBytes;
  static constexpr float kRestore = kLateFactor;

  __device__ static void pack(const StoredStrip<Block>& stored, std::byte* strip, int lane) {
    Codes codes{};
    codes.take(stored, lane);
    codes.words.store(strip, lane);
    Scales::pack(stored, strip + kScalesOffset, lane);
  }

  __device__ IntegerStrip(const std::byte* strip, int lane) {
    codes_.words.load(strip, lane);
    Scales::load_lines(strip + kScalesOffset, lane, lines_);
  }

  __device__ void read(int first, Fragment* out) const {
    uint32_t upper = 0;
    uint32_t lower = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (Share::changes_at(first + i)) {
        upper = Share::of_step(lines_, first + i);
        lower = Share::of_step(lines_ + Share::kLaneGroups, first + i);
      }
      const Fragment codes = codes_.of_step(first + i);
      out[i] = {weigh(codes.x, upper), weigh(codes.y, lower), weigh(codes.z, upper), weigh(codes.w, lower)};
    }
  }

 private:
  __device__ static uint32_t weigh(uint32_t codes, uint32_t line) {
    return bits_of(__hfma2(pair_of<__nv_bfloat162>(codes), spread(line, 0), spread(line, 1)));
  }

  Codes codes_;
  uint32_t lines_[2 * Share::kLaneGroups];  // By row and group.
};

}  // namespace stoker::cuda
