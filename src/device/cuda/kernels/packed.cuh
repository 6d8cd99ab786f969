#pragma once

#include "base/arithmetic.h"
#include "device/cuda/kernels/strip_grids.cuh"
#include "device/cuda/kernels/strip_integers.cuh"
#include "device/cuda/kernels/strip_minifloats.cuh"
#include "device/cuda/kernels/strip_ternary.cuh"
#include "device/cuda/kernels/weights.h"

// Weights in panels. A panel is four strips, one for each of four warps, and a strip is of the kind that
// suits its type.
namespace stoker::cuda {

// BF16 weights, as the fragments themselves: [step][lane].
struct Floats;

class FloatStrip : public PlainStrip {
 public:
  static constexpr int kBytes = kStepsPerPanel * kWarpSize * sizeof(Fragment);
  static constexpr float kRestore = 1;
  static constexpr bool kIsInRegisters = false;

  __device__ FloatStrip(const std::byte* strip, int lane)
      : own_(reinterpret_cast<const Fragment*>(strip) + lane) {}

  __device__ void read(int first, Fragment* out) const {
    out[0] = own_[first * kWarpSize];
    out[1] = own_[(first + 1) * kWarpSize];
  }

 private:
  const Fragment* own_;
};

template <typename Block>
constexpr auto strip_kind() {
  if constexpr (std::is_same_v<Block, Floats>) {
    return std::type_identity<FloatStrip>{};
  } else if constexpr (std::is_same_v<Block, BlockF8G32> || std::is_same_v<Block, BlockF8G64>) {
    return std::type_identity<MinifloatStrip<BlockF8G32>>{};
  } else if constexpr (std::is_same_v<Block, BlockMXFP4> || std::is_same_v<Block, BlockNVFP4>) {
    return std::type_identity<MinifloatStrip<Block>>{};
  } else if constexpr (std::is_same_v<Block, BlockIQ1_S>) {
    return std::type_identity<TernaryStrip>{};
  } else if constexpr (Block::kGrid) {
    return std::type_identity<GridStrip<Block>>{};
  } else {
    return std::type_identity<IntegerStrip<Block>>{};
  }
}

template <typename Block>
using StripFor = typename decltype(strip_kind<Block>())::type;

// Calls visit(std::type_identity<Strip>{}) for weights in panels.
template <typename Visitor>
void visit_strip_type(DType type, Visitor visit) {
  if (type == DType::kBF16) return visit(std::type_identity<FloatStrip>{});
  visit_block_type(
      type, [&]<typename Block>(std::type_identity<Block>) { visit(std::type_identity<StripFor<Block>>{}); });
}

// By the whole block.
template <typename Strip>
__device__ void prepare_table_now() {
  if constexpr (Strip::kHasTable) {
    Strip::prepare_table(blockDim.x);
    __syncthreads();
  }
}

// A block that must first fill a table takes several panels along the inputs.
template <typename Strip>
int depth_blocks(const Weights& weights) {
  return divide_up(weights.inputs, kPanelDepth * (Strip::kHasTable ? 16 : 1));
}

// Panels follow each other along the inputs, then along the rows.
template <typename Strip>
__device__ std::byte* strip_of(const Weights& weights, int strip_row, int depth_index) {
  const size_t panels_deep = (weights.inputs + kPanelDepth - 1) / kPanelDepth;
  const size_t panel = strip_row / kStripsPerPanel * panels_deep + depth_index;
  return weights.data + (panel * kStripsPerPanel + strip_row % kStripsPerPanel) * Strip::kBytes;
}

}  // namespace stoker::cuda
