#pragma once

#include "device/cuda/kernels/strip.cuh"

// Strips of FP4 and FP8. Put the sign of such a number where BF16 has its own, and the other bits so that
// the exponents end together: that is the number times a power of two, even if it is subnormal.
namespace stoker::cuda {

// Each half of a word holds kSlots numbers, and the two halves of one slot make a pair.
template <int Bits>
struct Minifloats {
  static constexpr int kSlots = 16 / Bits;
  static constexpr int kMagnitudeMask = (1 << (Bits - 1)) - 1;
  static constexpr int kMagnitudeInBf16 = Bits == 4 ? 6 : 4;

  // What scales are raised by. FP4's are for levels of twice the value.
  static constexpr float kRaise = (Bits == 4 ? 0x1p127F : 0x1p120F) / kLateFactor;

  // FP8 stays in its bytes. Of FP4, two slots move with a single shift.
  static constexpr int sign_at(int slot) { return Bits == 8 ? 7 + 8 * slot : 0xdecf >> 4 * slot & 15; }
  static constexpr int magnitude_at(int slot) { return Bits == 8 ? 8 * slot : 0x9036 >> 4 * slot & 15; }

  static constexpr uint32_t put(uint32_t code, int slot, int member) {
    return (code >> (Bits - 1) << sign_at(slot) | (code & kMagnitudeMask) << magnitude_at(slot))
           << 16 * member;
  }

  __device__ static uint32_t pair(uint32_t word, int slot) {
    const int move = kMagnitudeInBf16 - magnitude_at(slot);
    const uint32_t magnitudes = move >= 0 ? word << move : word >> -move;
    return (word << (15 - sign_at(slot)) & kBothSigns) |
           (magnitudes & 0x00010001 * (kMagnitudeMask << kMagnitudeInBf16));
  }

  // From a word for each row of FP8, or from one word of FP4, given twice.
  __device__ static Fragment widen(uint32_t upper, uint32_t lower) {
    return {pair(upper, slot_for(0)), pair(lower, slot_for(1)), pair(upper, slot_for(2)),
            pair(lower, slot_for(3))};
  }

  static constexpr int slot_for(int fragment_slot) { return Bits == 8 ? fragment_slot / 2 : fragment_slot; }
};

// The scales of both of a lane's rows, rounded to BF16. That leaves MXFP4's as they are.
template <typename Block, int Group>
struct RoundedScales {
  using Share = ScaleShare<Group>;
  static constexpr int kBytes = kWarpSize * sizeof(uint32_t);

  template <typename Stored>
  __device__ static void pack(const StoredStrip<Stored>& stored, std::byte* scales, int lane) {
    const auto scale = [&](int half) {
      const Stored* block = stored.block(half * 8 + lane / 4, Share::first_input(lane, 0));
      return block != nullptr ? block->float_scale(0) * Minifloats<Block::kBits>::kRaise : 0;
    };
    reinterpret_cast<uint32_t*>(scales)[lane] = bf16_pair(scale(0), scale(1));
  }

  __device__ static void load(const std::byte* scales, int lane, uint32_t* out) {
    out[0] = reinterpret_cast<const uint32_t*>(scales)[lane];
  }
};

// NVFP4's stay bytes. Each strip ends in the matrix's factor, so that no kernel needs to know of it.
struct Nvfp4Scales {
  using Share = ScaleShare<BlockNVFP4::kGroup>;
  static constexpr int kFactorOffset = kWarpSize * sizeof(uint32_t);
  static constexpr int kBytes = kFactorOffset + sizeof(uint2);

  __device__ static void pack(const StoredStrip<BlockNVFP4>& stored, std::byte* scales, int lane) {
    uint32_t bytes = 0;
    for (int own = 0; own < Share::kLaneGroups; ++own) {
      for (int half = 0; half < 2; ++half) {
        const int input = Share::first_input(lane, own);
        if (const BlockNVFP4* block = stored.block(half * 8 + lane / 4, input))
          bytes |= block->scale_bits(stored.group(input)) << (16 * half + 8 * own);
      }
    }
    reinterpret_cast<uint32_t*>(scales)[lane] = bytes;
    // A scale is read as a half that is 256 times too small, and levels are twice the value.
    *reinterpret_cast<float*>(scales + kFactorOffset) = stored.factor * 128 * Minifloats<4>::kRaise;
  }

  __device__ static void load(const std::byte* scales, int lane, uint32_t* out) {
    const uint32_t bytes = reinterpret_cast<const uint32_t*>(scales)[lane];
    const float factor = *reinterpret_cast<const float*>(scales + kFactorOffset);
#pragma unroll
    for (int own = 0; own < Share::kLaneGroups; ++own) {
      const float2 rows = __half22float2(pair_of<__half2>((own == 0 ? bytes << 7 : bytes >> 1) & 0x3f803f80));
      out[own] = bf16_pair(rows.x * factor, rows.y * factor);
    }
  }
};

template <typename Block>
class MinifloatStrip : public PlainStrip {
  using Numbers = Minifloats<Block::kBits>;
  using Words = LaneWords<2 * Block::kBits>;
  using Scales =
      std::conditional_t<std::is_same_v<Block, BlockNVFP4>, Nvfp4Scales, RoundedScales<Block, Block::kGroup>>;
  using Share = typename Scales::Share;

  static constexpr int word_of(int step, int half) { return Block::kBits == 8 ? 2 * step + half : step; }

 public:
  static constexpr int kBytes = Words::kBytes + Scales::kBytes;
  static constexpr float kRestore = kLateFactor;

  template <typename Stored>
  __device__ static void pack(const StoredStrip<Stored>& stored, std::byte* strip, int lane) {
    Words words{};
#pragma unroll 1
    for (int step = 0; step < kStepsPerPanel; ++step) {
      for (int slot = 0; slot < 4; ++slot) {
        for (int member = 0; member < 2; ++member) {
          const FragmentPlace place(lane, step, slot, member);
          if (const Stored* block = stored.block(place.row, place.input)) {
            words.at[word_of(step, slot % 2)] |=
                Numbers::put(block->code(stored.index(place.input)), Numbers::slot_for(slot), member);
          }
        }
      }
    }
    words.store(strip, lane);
    Scales::pack(stored, strip + Words::kBytes, lane);
  }

  __device__ MinifloatStrip(const std::byte* strip, int lane) {
    words_.load(strip, lane);
    Scales::load(strip + Words::kBytes, lane, scales_);
  }

  __device__ void read(int first, Fragment* out) const {
    uint32_t scales = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int step = first + i;
      if (Share::changes_at(step)) scales = Share::of_step(scales_, step);
      out[i] = scale_rows(Numbers::widen(words_.at[word_of(step, 0)], words_.at[word_of(step, 1)]), scales);
    }
  }

 private:
  Words words_;
  uint32_t scales_[Share::kLaneGroups];
};

// Row-major FP8 has its inputs reordered within each 16, so that four neighbouring bytes are the word that a
// lane widens. Activations in FP8 are reordered alike. This gives the input that a byte belongs to.
constexpr int fp8_input_at(int byte) {
  return byte / 16 * 16 + byte % 16 / 4 * 2 + byte % 2 * 8 + byte % 4 / 2;
}

}  // namespace stoker::cuda
