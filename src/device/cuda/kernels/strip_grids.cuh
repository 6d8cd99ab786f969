#pragma once

#include <bit>

#include "device/cuda/kernels/reduce.cuh"
#include "device/cuda/kernels/strip.cuh"

// Strips of the types whose weights are points of a grid. They keep the points' numbers, as the file does.
//
// The grid lies in shared memory, as rows of eight BF16 numbers. ldmatrix takes the address of such a row
// from each lane and deals its numbers out to a quad, so one instruction looks up all that a step needs.
namespace stoker::cuda {

template <typename Block>
concept HasSigns = requires(const Block& block) { block.signs(0); };

// A point of four numbers fills its row twice.
template <typename Block>
struct GridRows {
  alignas(kChunkBytes) uint16_t at[Block::kPoints][kChunkNumbers];

  constexpr GridRows() : at{} {
    for (int point = 0; point < Block::kPoints; ++point) {
      for (int i = 0; i < kChunkNumbers; ++i) {
        const auto number = static_cast<float>(Block::coordinate(point, i % Block::kPointLength));
        at[point][i] = std::bit_cast<uint32_t>(number) >> 16;
      }
    }
  }
};

template <typename Block>
__device__ constexpr GridRows<Block> kGridRows;

// ldmatrix reads eight rows at once, and is slowed by those that share their banks. So a small grid is
// repeated, and the lanes take different copies.
template <typename Block>
struct GridTable {
  static constexpr int kRows = kGridTableBytes / kChunkBytes;
  static constexpr int kCopies = kRows / Block::kPoints;
  static constexpr int kPointBytes = kCopies * kChunkBytes;

  __device__ static uint4* rows() {
    __shared__ uint4 table[kRows];
    return table;
  }

  __device__ static void fill(int threads) {
#pragma unroll 4
    for (int row = threadIdx.x; row < kRows; row += threads)
      rows()[row] = *reinterpret_cast<const uint4*>(kGridRows<Block>.at[row / kCopies]);
  }
};

// The numbers of the points that a lane looks up, as one string of bits. They are those of row lane % 16, in
// the first or the second half of each step.
template <typename Block>
struct GridPoints {
  static constexpr int kPerStep = kChunkNumbers / Block::kPointLength;
  static constexpr int kBits = std::bit_width(unsigned{Block::kPoints - 1});
  static constexpr int kLaneBytes = kPerStep * kBits;

  // In memory, whole pairs of words are followed by a plane of two bytes and one of a single byte.
  using Words = LaneWords<kLaneBytes / 8 * 2>;
  static constexpr int kTwoBytes = kLaneBytes & 2;
  static constexpr int kOddOffset = Words::kBytes + kWarpSize * kTwoBytes;
  static constexpr int kBytes = kWarpSize * kLaneBytes;

  __device__ static void pack(const StoredStrip<Block>& stored, std::byte* out, int lane) {
    Words words{};
    uint32_t rest = 0;
#pragma unroll
    for (int i = 0; i < kStepsPerPanel * kPerStep; ++i) {
      const int input = i / kPerStep * 16 + lane / 16 * 8 + i % kPerStep * Block::kPointLength;
      const Block* block = stored.block(lane % 16, input);
      const uint64_t point = block != nullptr ? block->point(stored.index(input) / Block::kPointLength) : 0;
      const uint64_t bits = point << i * kBits % 32;
      for (int half = 0; half < 2; ++half) {
        const int word = i * kBits / 32 + half;
        (word < kLaneBytes / 4 ? words.at[word] : rest) |= static_cast<uint32_t>(bits >> 32 * half);
      }
    }
    words.store(out, lane);
    if (kTwoBytes != 0) reinterpret_cast<uint16_t*>(out + Words::kBytes)[lane] = rest;
    if (kLaneBytes % 2 != 0) reinterpret_cast<uint8_t*>(out + kOddOffset)[lane] = rest >> 8 * kTwoBytes;
  }

  __device__ GridPoints(const std::byte* from, int lane)
      : copy_offset(lane % GridTable<Block>::kCopies * kChunkBytes) {
    words.load(from, lane);
    if (kTwoBytes != 0) rest = reinterpret_cast<const uint16_t*>(from + Words::kBytes)[lane];
    if (kLaneBytes % 2 != 0)
      rest |= reinterpret_cast<const uint8_t*>(from + kOddOffset)[lane] << 8 * kTwoBytes;
  }

  __device__ Fragment look_up(int index) const {
    constexpr unsigned kPointBytes = GridTable<Block>::kPointBytes;
    // The 32 bits from `first` on hold the point's offset in the table.
    const int first = index * kBits - std::countr_zero(kPointBytes) + 32;
    const auto word = [&](int i) { return i == 0 ? 0 : i <= kLaneBytes / 4 ? words.at[i - 1] : rest; };
    const uint32_t bits = __funnelshift_r(word(first / 32), word(first / 32 + 1), first % 32);
    return load_matrices(shared_address(GridTable<Block>::rows()) +
                         ((bits & (Block::kPoints - 1) * kPointBytes) | copy_offset));
  }

  __device__ Fragment of_step(int step) const {
    if constexpr (kPerStep == 1) return look_up(step);
    const Fragment first = look_up(2 * step);
    const Fragment second = look_up(2 * step + 1);
    return threadIdx.x % 4 < 2 ? first : second;
  }

  Words words;
  uint32_t rest = 0;
  uint32_t copy_offset;
};

// The block's scale for both of a quad's rows, the upper one's in the low half.
template <typename Block>
__device__ uint32_t super_scales(const StoredStrip<Block>& stored, int lane) {
  const auto scale = [&](int row) -> uint32_t {
    return stored.block(row, 0) != nullptr ? stored.block(row, 0)->super_scale() : 0;
  };
  return scale(lane / 4) | scale(lane / 4 + 8) << 16;
}

// A lane has a word with the signs of the first weights of its 32 pairs, and one with those of the second.
// Most types leave out each octet's last sign, which makes the number of set ones even. That frees the second
// word of a quad's last lane for the block's scales.
template <typename Block>
struct GridSigns {
  static constexpr bool kHasParity = !std::is_same_v<Block, BlockIQ2_S>;
  static constexpr int kScalesOffset = kWarpSize * sizeof(uint2);
  static constexpr int kBytes = kScalesOffset + (kHasParity ? 0 : kQuads * sizeof(uint32_t));

  static constexpr int scales_offset(int lane) {
    return kHasParity ? (lane | 3) * sizeof(uint2) + 4 : kScalesOffset + lane / 4 * sizeof(uint32_t);
  }

  __device__ static void pack(const StoredStrip<Block>& stored, std::byte* out, int lane) {
    const auto signs = [&](int member) {
      uint32_t word = 0;
      for (int pair = 0; pair < 32; ++pair) {
        const FragmentPlace place(lane, pair / 4, pair % 4, member);
        if (const Block* block = stored.block(place.row, place.input))
          word |= (block->signs(stored.index(place.input) / 8) >> place.input % 8 & 1U) << (pair ^ 15);
      }
      return word;
    };
    reinterpret_cast<uint2*>(out)[lane] = {signs(0), signs(1)};
    if (lane % 4 == 3) *reinterpret_cast<uint32_t*>(out + scales_offset(lane)) = super_scales(stored, lane);
  }

  __device__ GridSigns(const std::byte* from, int lane)
      : supers(*reinterpret_cast<const uint32_t*>(from + scales_offset(lane))) {
    uint2 stored = reinterpret_cast<const uint2*>(from)[lane];
    if constexpr (kHasParity) {
      const bool is_last = lane % 4 == 3;
      const uint32_t parity = reduce_lanes<4>(is_last ? stored.x : stored.x ^ stored.y,
                                              [](uint32_t a, uint32_t b) { return a ^ b; });
      if (is_last) stored.y = parity;
    }
    signs[0] = __byte_perm(stored.x, stored.y, 0x5410);
    signs[1] = __byte_perm(stored.x, stored.y, 0x7632);
  }

  __device__ Fragment weigh(Fragment points, uint32_t scales, int step) const {
    const auto with_signs = [&](uint32_t pair, int slot) {
      return pair ^ (signs[step / 4] << (step % 4 * 4 + slot) & kBothSigns);
    };
    return scale_rows(
        {with_signs(points.x, 0), with_signs(points.y, 1), with_signs(points.z, 2), with_signs(points.w, 3)},
        scales);
  }

  uint32_t supers;
  uint32_t signs[2];
};

// IQ1_M has no signs. A bit says whether an octet is raised by 1 or lowered.
template <typename Block>
struct GridShifts {
  static constexpr int kPerRow = kPanelDepth / 8;
  using Bits = uint32_t;  // [quad], the lower row's above.
  static constexpr int kBitsOffset = kQuads * sizeof(uint32_t);
  static constexpr int kBytes = kBitsOffset + kQuads * sizeof(Bits);

  __device__ static void pack(const StoredStrip<Block>& stored, std::byte* out, int lane) {
    uint32_t bits = 0;
    for (int i = 0; i < 2 * kPerRow; ++i) {
      const int input = i % kPerRow * 8;
      if (const Block* block = stored.block(lane / 4 + i / kPerRow * 8, input))
        bits |= uint32_t{block->is_lowered(stored.index(input) / 8)} << (i ^ (kPerRow - 1));
    }
    reinterpret_cast<uint32_t*>(out)[lane / 4] = super_scales(stored, lane);
    reinterpret_cast<Bits*>(out + kBitsOffset)[lane / 4] = bits;
  }

  __device__ GridShifts(const std::byte* from, int lane)
      : supers(reinterpret_cast<const uint32_t*>(from)[lane / 4]),
        lowered(reinterpret_cast<const Bits*>(from + kBitsOffset)[lane / 4]) {}

  __device__ Fragment weigh(Fragment points, uint32_t scales, int step) const {
    const auto weights = [&](uint32_t pair, int slot) {
      const uint32_t shifts = scales ^ (lowered << (2 * step + slot / 2) & kBothSigns);
      return bits_of(
          __hfma2(pair_of<__nv_bfloat162>(pair), spread(scales, slot % 2), spread(shifts, slot % 2)));
    };
    return {weights(points.x, 0), weights(points.y, 1), weights(points.z, 2), weights(points.w, 3)};
  }

  uint32_t supers;
  uint32_t lowered;  // The first bit of each row at the top of its half.
};

template <typename Block>
class GridStrip {
  using Points = GridPoints<Block>;
  using Rest = std::conditional_t<HasSigns<Block>, GridSigns<Block>, GridShifts<Block>>;
  using Share = ScaleShare<Block::kGroup>;

  // A group's scale is an odd number, of which a lane keeps the upper four bits.
  using Nibbles = std::conditional_t<Share::kLaneGroups == 1, uint8_t, uint16_t>;
  static constexpr int kNibblesOffset = Points::kBytes + Rest::kBytes;

 public:
  static constexpr int kBytes = kNibblesOffset + kWarpSize * sizeof(Nibbles);
  static constexpr float kRestore = 1;
  static constexpr bool kIsInRegisters = true;
  static constexpr bool kHasTable = true;

  __device__ static void prepare_table(int threads) { GridTable<Block>::fill(threads); }

  __device__ static void pack(const StoredStrip<Block>& stored, std::byte* strip, int lane) {
    Points::pack(stored, strip, lane);
    Rest::pack(stored, strip + Points::kBytes, lane);
    uint32_t nibbles = 0;
    for (int i = 0; i < 2 * Share::kLaneGroups; ++i) {
      const int input = Share::first_input(lane, i / 2);
      if (const Block* block = stored.block(lane / 4 + i % 2 * 8, input))
        nibbles |= block->scale(stored.group(input)) / 2 << 4 * i;
    }
    reinterpret_cast<Nibbles*>(strip + kNibblesOffset)[lane] = nibbles;
  }

  __device__ GridStrip(const std::byte* strip, int lane)
      : points_(strip, lane), rest_(strip + Points::kBytes, lane) {
    const uint32_t nibbles = reinterpret_cast<const Nibbles*>(strip + kNibblesOffset)[lane];
    const float2 supers = __half22float2(pair_of<__half2>(rest_.supers));
    const auto scale = [&](float super, int i) {
      return super * fmaf(nibbles >> 4 * i & 15, 2 * Block::kUnit, Block::kUnit);
    };
#pragma unroll
    for (int own = 0; own < Share::kLaneGroups; ++own)
      scales_[own] = bf16_pair(scale(supers.x, 2 * own), scale(supers.y, 2 * own + 1));
  }

  __device__ void read(int first, Fragment* out) const {
    uint32_t scales = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (Share::changes_at(first + i)) scales = Share::of_step(scales_, first + i);
      out[i] = rest_.weigh(points_.of_step(first + i), scales, first + i);
    }
  }

 private:
  Points points_;
  Rest rest_;
  uint32_t scales_[Share::kLaneGroups];
};

}  // namespace stoker::cuda
