#pragma once

#include "device/cuda/kernels/mma.cuh"
#include "device/cuda/layout.h"
#include "formats/blocks.h"

// What the layouts of all strips share. A strip is 16 rows by 128 inputs, which one warp multiplies in eight
// steps. Four neighbouring lanes, a quad, hold an upper row and the one eight below it. Each kind of strip
// has
//
//   pack(stored, strip, lane)   which writes it from a file's blocks;
//   a constructor               which takes a lane's share of it into registers;
//   read(first, out)            which gives the fragments of steps `first` and `first + 1`. `first` is even,
//                               and known at compile time. The fragments are too small by kRestore.
namespace stoker::cuda {

constexpr int kStepsPerPanel = kPanelDepth / 16;
constexpr int kQuads = kWarpSize / 4;
constexpr uint32_t kBothSigns = 0x80008000;

// Codes that are read as BF16 numbers without conversion are tiny, and a scale that made up for all of that
// would overflow. So sums are multiplied by the rest.
constexpr float kLateFactor = 0x1p33F;

template <typename T, int Count>
struct alignas(sizeof(T) * Count) Vector {
  T at[Count];
};

// A strip's weights in a file's blocks.
template <typename Block>
struct StoredStrip {
  const Block* matrix;
  int rows;
  int inputs;
  int first_row;
  int first_input;
  float factor;  // On top of all scales.

  // Null past the matrix's edges, where the strip is padded.
  __device__ const Block* block(int row, int input) const {
    if (first_row + row >= rows || first_input + input >= inputs) return nullptr;
    return matrix + (size_t{1} * (first_row + row) * inputs + first_input + input) / Block::kLength;
  }

  __device__ const Block* nearest_block(int row, int input) const {
    const unsigned blocks = static_cast<unsigned>(inputs) / Block::kLength;
    return matrix + size_t{blocks} * min(first_row + row, rows - 1) +
           min(in_row(input) / Block::kLength, blocks - 1);
  }

  // Spelled so that the compiler knows the low bits.
  __device__ unsigned in_row(int input) const {
    return (first_input & -kPanelDepth) | static_cast<unsigned>(input) % kPanelDepth;
  }
  __device__ int index(int input) const { return in_row(input) % Block::kLength; }
  __device__ int group(int input) const { return index(input) / Block::kGroup; }
};

// Where in its strip a weight of a lane's fragments lies. `slot` counts a fragment's x, y, z and w.
struct FragmentPlace {
  int row;
  int input;

  __device__ FragmentPlace(int lane, int step, int slot, int member)
      : row(lane / 4 + slot % 2 * 8), input(16 * step + slot / 2 * 8 + lane % 4 * 2 + member) {}
};

// The lanes of a quad share out the scales of their rows, and pass each other those of the step at hand.
template <int Group>
struct ScaleShare {
  static constexpr int kRowGroups = kPanelDepth / Group;
  static constexpr int kOwners = kRowGroups < 4 ? kRowGroups : 4;
  static constexpr int kLaneGroups = kRowGroups / kOwners;
  static constexpr int kPlaces = kQuads * kOwners;

  static constexpr int place(int lane) { return lane / 4 * kOwners + lane % kOwners; }
  static constexpr int first_input(int lane, int own) { return (lane % kOwners * kLaneGroups + own) * Group; }

  // Whether `step`, of two that are read together, needs other scales than the one before.
  static constexpr bool changes_at(int step) { return step % 2 == 0 || Group == 16; }

  __device__ static uint32_t of_step(const uint32_t* own, int step) {
    const int group = step * 16 / Group;
    return kOwners == 1 ? own[0] : __shfl_sync(kAllLanes, own[group % kLaneGroups], group / kLaneGroups, 4);
  }
};

// A lane's codes lie in pairs of words, [pair][lane].
template <int Count>
struct LaneWords {
  static constexpr int kBytes = Count * kWarpSize * sizeof(uint32_t);

  uint32_t at[Count];

  __device__ void load(const std::byte* from, int lane) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const uint2 pair = reinterpret_cast<const uint2*>(from)[i * kWarpSize + lane];
      at[2 * i] = pair.x;
      at[2 * i + 1] = pair.y;
    }
  }

  __device__ void store(std::byte* to, int lane) const {
    for (int i = 0; i < Count / 2; ++i)
      reinterpret_cast<uint2*>(to)[i * kWarpSize + lane] = {at[2 * i], at[2 * i + 1]};
  }
};

__device__ inline uint32_t bf16_pair(float low, float high) {
  return bits_of(__floats2bfloat162_rn(low, high));
}
__device__ inline float from_half(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

// Both halves become the low one, or the high one. That costs no instruction.
__device__ inline __nv_bfloat162 spread(uint32_t pair, int half) {
  const auto numbers = pair_of<__nv_bfloat162>(pair);
  return half == 0 ? __low2bfloat162(numbers) : __high2bfloat162(numbers);
}

// `scales` has the upper row's in its low half.
__device__ inline Fragment scale_rows(Fragment numbers, uint32_t scales) {
  const auto times = [&](uint32_t pair, int half) {
    return bits_of(pair_of<__nv_bfloat162>(pair) * spread(scales, half));
  };
  return {times(numbers.x, 0), times(numbers.y, 1), times(numbers.z, 0), times(numbers.w, 1)};
}

// The defaults of a strip's interface.
struct PlainStrip {
  static constexpr bool kIsInRegisters =
      true;  // Once it is constructed, it reads nothing more of its memory.

  // If so, the block's first threads call prepare_table(how many they are), and then wait for each other.
  static constexpr bool kHasTable = false;
};

}  // namespace stoker::cuda
