#pragma once

#include "device/cuda/kernels/strip_grids.cuh"

// Strips of IQ1_S. Its grid is too large to be repeated in shared memory, and ldmatrix would meet a bank
// conflict at nearly every point. But a coordinate has only three values, so a whole point fits one word.
//
// For a group of 32 inputs, each lane of a quad looks up one octet of both rows. The lanes then trade
// coordinates until each has those of its fragments, and make weights of them as of any integer code.
namespace stoker::cuda {

// Each half has a nibble for each pair of coordinates: the low half for the first of the pair.
struct TernaryWords {
  alignas(kChunkBytes) uint32_t at[BlockIQ1_S::kPoints];

  constexpr TernaryWords() : at{} {
    for (int point = 0; point < BlockIQ1_S::kPoints; ++point) {
      for (int i = 0; i < 8; ++i)
        at[point] |= (BlockIQ1_S::digits(point) >> 2 * i & 3) << (i % 2 * 16 + i / 2 * 4);
    }
  }
};

__device__ constexpr TernaryWords kTernaryWords;

class TernaryStrip {
  using Block = BlockIQ1_S;
  using Share = ScaleShare<Block::kGroup>;
  static constexpr int kGroups = kPanelDepth / Block::kGroup;
  static constexpr int kPointBits = 11;

  // A lane has three words: eight points, then a scale of three bits and a sign for each row of its own
  // group.
  static constexpr int kLastWordOffset = kWarpSize * sizeof(uint2);
  static constexpr int kSupersOffset = kLastWordOffset + kWarpSize * sizeof(uint32_t);

 public:
  static constexpr int kBytes = kSupersOffset + kQuads * sizeof(uint32_t);
  static constexpr float kRestore = kLateFactor;
  static constexpr bool kIsInRegisters = true;
  static constexpr bool kHasTable = true;

  __device__ static void prepare_table(int threads) {
#pragma unroll 4
    for (int i = threadIdx.x; i < sizeof(TernaryWords) / sizeof(uint4); i += threads)
      reinterpret_cast<uint4*>(table())[i] = reinterpret_cast<const uint4*>(kTernaryWords.at)[i];
  }

  __device__ static void pack(const StoredStrip<Block>& stored, std::byte* strip, int lane) {
    uint32_t words[3] = {};
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int input = i / 2 * Block::kGroup + lane % 4 * 8;
      const Block* block = stored.block(lane / 4 + i % 2 * 8, input);
      if (block == nullptr) continue;
      const int octet = stored.index(input) / 8;
      const uint64_t bits = uint64_t{1} * block->point(octet) << i * kPointBits % 32;
      words[i * kPointBits / 32] |= static_cast<uint32_t>(bits);
      words[min(i * kPointBits / 32 + 1, 2)] |= static_cast<uint32_t>(bits >> 32);
      if (i / 2 == lane % 4)
        words[2] |= (block->scale(stored.group(input)) / 2 | uint32_t{block->is_lowered(octet)} << 3)
                    << (24 + i % 2 * 4);
    }
    reinterpret_cast<uint2*>(strip)[lane] = {words[0], words[1]};
    reinterpret_cast<uint32_t*>(strip + kLastWordOffset)[lane] = words[2];
    reinterpret_cast<uint32_t*>(strip + kSupersOffset)[lane / 4] = super_scales(stored, lane);
  }

  __device__ TernaryStrip(const std::byte* strip, int lane) {
    const uint2 first = reinterpret_cast<const uint2*>(strip)[lane];
    words_[0] = first.x;
    words_[1] = first.y;
    words_[2] = reinterpret_cast<const uint32_t*>(strip + kLastWordOffset)[lane];
    const float2 supers = __half22float2(reinterpret_cast<const __half2*>(strip + kSupersOffset)[lane / 4]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t nibble = words_[2] >> (24 + 4 * half);
      const float scale = (half == 0 ? supers.x : supers.y) * (2 * (nibble & 7) + 1);
      // The lower row's codes lie two bits higher.
      lines_[half] = bf16_pair(scale * (half == 0 ? 0x1p100F : 0x1p98F),
                               scale * ((nibble & 8) != 0 ? -1.125F / kLateFactor : -0.875F / kLateFactor));
    }
  }

  __device__ void read(int first, Fragment* out) const {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t codes = look_up(first) | look_up(first + 1) << 2;
    // Nibble i of lane j trades places with nibble j of lane i: first by pairs of them, then singly.
    codes = __byte_perm(codes, __shfl_xor_sync(kAllLanes, codes, 2), lane & 2 ? 0x3715 : 0x6240);
    const uint32_t other = __shfl_xor_sync(kAllLanes, codes, 1);
    const uint32_t kept = lane & 1 ? 0xf0f0f0f0 : 0x0f0f0f0f;
    codes = (codes & kept) | (__funnelshift_r(other, other, lane & 1 ? 4 : 28) & ~kept);

    const uint32_t lines[] = {Share::of_step(lines_, first), Share::of_step(lines_ + 1, first)};
    const auto weights = [&](int octet, int half) {
      const auto pair = pair_of<__nv_bfloat162>(codes >> 4 * octet & 0x00030003 << 2 * half);
      return bits_of(__hfma2(pair, spread(lines[half], 0), spread(lines[half], 1)));
    };
    out[0] = {weights(0, 0), weights(0, 1), weights(1, 0), weights(1, 1)};
    out[1] = {weights(2, 0), weights(2, 1), weights(3, 0), weights(3, 1)};
  }

 private:
  __device__ static uint32_t* table() {
    __shared__ __align__(kChunkBytes) uint32_t words[Block::kPoints];
    return words;
  }

  // The upper row's point in a group, and then the lower row's.
  __device__ uint32_t look_up(int index) const {
    const int first = index * kPointBits;
    const uint32_t bits = __funnelshift_r(words_[first / 32], words_[min(first / 32 + 1, 2)], first % 32);
    return table()[bits % Block::kPoints];
  }

  uint32_t words_[3];
  uint32_t lines_[2];  // As in strip_integers.cuh, for both rows of this lane's group.
};

}  // namespace stoker::cuda
