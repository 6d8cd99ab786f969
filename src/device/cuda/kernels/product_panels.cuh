#pragma once

#include "base/arithmetic.h"
#include "device/cuda/kernels/packed.cuh"
#include "device/cuda/kernels/product.h"
#include "device/cuda/kernels/ring.cuh"

// The kinds of panels: how they reach shared memory, and how they meet a tile of tokens there.
namespace stoker::cuda {

// The warps that fetch a block's weights, and as many for its input. Without Hopper's copy engine, one of
// each could not keep up with memory.
constexpr int fetchers(bool is_hopper) { return is_hopper ? 1 : 2; }
constexpr int kFetchers = fetchers(warpgroup::kAvailable);

// Where a block's weights are: `rows` rows of panels from `first_row` on, starting at `first_depth`.
struct PanelRange {
  int first_row;
  int rows;
  int first_depth;
  Reuse reuse;
  int fetcher;  // Which share of each panel this warp takes.
};

template <typename Strip>
struct PackedPanel : Strip {
  static constexpr int kBytes = kStripsPerPanel * Strip::kBytes;

  // One warp keeps memory busy only if it has next to nothing to calculate, so addresses just move on.
  struct Source {
    __device__ Source(const Weights& weights, const Table& /*dense*/, const PanelRange& panels)
        : range(panels),
          next(strip_of<Strip>(weights, panels.first_row * kStripsPerPanel, panels.first_depth)),
          row_bytes(divide_up(weights.inputs, kPanelDepth) * kBytes) {}

    __device__ void fetch_next(const Fill& fill, uint32_t destination) {
      constexpr int kShare = kBytes / kFetchers;
      const int offset = range.fetcher * kShare;
      const std::byte* panel = next;
#pragma unroll 1
      for (int row = 0; row < range.rows; ++row, panel += row_bytes, destination += kBytes) {
        fill.bytes(destination + offset, panel + offset, kShare, range.reuse);
      }
      next += kBytes;
    }

    PanelRange range;
    const std::byte* next;
    int row_bytes;
  };

  __device__ PackedPanel(const std::byte* panel, int strip, int lane)
      : Strip(panel + strip * Strip::kBytes, lane) {}
};

// Row-major BF16.
struct DensePanel : PlainStrip {
  static constexpr bool kIsInRegisters = false;
  static constexpr int kBytes = kPanelRows * kPanelDepth * sizeof(__nv_bfloat16);
  static constexpr float kRestore = 1;

  struct Source {
    __device__ Source(const Weights& /*weights*/, const Table& dense, const PanelRange& panels)
        : range(panels), table(dense), column(panels.first_depth * kPanelDepth) {}

    __device__ void fetch_next(const Fill& fill, uint32_t destination) {
      constexpr int kShare = kPanelRows / kFetchers;
      const int offset = range.fetcher * kShare;
#pragma unroll 1
      for (int row = range.first_row; row < range.first_row + range.rows; ++row, destination += kBytes) {
        fill.rows<kPanelDepth>(Tile<kPanelRows>{destination}, offset, kShare, table,
                               {row * kPanelRows + offset, column}, range.reuse);
      }
      column += kPanelDepth;
    }

    PanelRange range;
    const Table& table;
    int column;
  };

  __device__ DensePanel(const std::byte* panel, int strip, int lane)
      : tile{shared_address(panel)}, row(strip * kStripRows + lane % 16), chunk(lane / 16) {}

  __device__ void read(int first, Fragment* out) const {
    out[0] = load_matrices(tile.chunk(row, 2 * first + chunk));
    out[1] = load_matrices(tile.chunk(row, 2 * first + 2 + chunk));
  }

  Tile<kPanelRows> tile;
  int row;
  int chunk;
};

// Row-major FP8, which is fetched as a table of byte pairs. The scales of the panel's rows follow its tile.
struct Fp8Panel : PlainStrip {
  using Codes = Tile<kPanelRows>;
  static constexpr int kBytes = Codes::kSlabBytes + 8 * Codes::kRowBytes;  // Tiles start with the swizzle.
  static constexpr float kRestore = kLateFactor;

  struct Source {
    __device__ Source(const Weights& weights, const Table& dense, const PanelRange& panels)
        : range(panels), table(dense), scales(weights.scales), depth(panels.first_depth) {}

    __device__ void fetch_next(const Fill& fill, uint32_t destination) {
      constexpr int kShare = kPanelRows / kFetchers;
      const int offset = range.fetcher * kShare;
#pragma unroll 1
      for (int row = range.first_row; row < range.first_row + range.rows; ++row, destination += kBytes) {
        const int first = row * kPanelRows + offset;
        fill.rows<kSlabColumns>(Codes{destination}, offset, kShare, table, {first, depth * kSlabColumns},
                                range.reuse);
        fill.bytes(destination + Codes::kSlabBytes + offset * sizeof(float),
                   reinterpret_cast<const std::byte*>(&scales.at(first, depth * kPanelDepth)),
                   kShare * sizeof(float), Reuse::kAgain);
      }
      ++depth;
    }

    PanelRange range;
    const Table& table;
    RowScales scales;
    int depth;
  };

  __device__ Fp8Panel(const std::byte* panel, int strip, int lane) {
    const Codes tile{shared_address(panel)};
#pragma unroll
    for (int i = 0; i < kStepsPerPanel / 2; ++i)
      words[i] = load_matrices(tile.chunk(strip * kStripRows + lane % 16, 2 * i + lane / 16));
    const float* own =
        reinterpret_cast<const float*>(panel + Codes::kSlabBytes) + strip * kStripRows + lane / 4;
    scales = bf16_pair(own[0] * Minifloats<8>::kRaise, own[8] * Minifloats<8>::kRaise);
  }

  __device__ void read(int first, Fragment* out) const {
    const uint4 two_steps = words[first / 2];
    out[0] = scale_rows(Minifloats<8>::widen(two_steps.x, two_steps.y), scales);
    out[1] = scale_rows(Minifloats<8>::widen(two_steps.z, two_steps.w), scales);
  }

  uint4 words[kStepsPerPanel / 2];
  uint32_t scales;
};

// Warps that multiply alone each read the whole input tile, and shared memory cannot keep up with many
// tokens.
constexpr bool uses_warpgroups(int tokens) { return warpgroup::kAvailable && tokens > 8; }

constexpr int kStepsPerSlab = kSlabColumns / 16;

// The tokens' inputs to one panel, as two slabs.
struct InputTile {
  using Slab = Tile<kLeastProductTokens>;  // Within one slab, the number of rows does not matter.

  uint32_t address;
  int tokens;

  __device__ Slab slab(int index) const { return {address + index * tokens * Slab::kRowBytes}; }

  // Eight tokens, as the right operands of `step` and the next.
  __device__ uint4 load(int first_token, int step) const {
    const int lane = threadIdx.x % kWarpSize;
    return load_matrices(
        slab(step / kStepsPerSlab).chunk(first_token + lane % 8, step % kStepsPerSlab * 2 + lane / 8));
  }
};

// For a single tile of tokens, where a warp's time goes into waiting. It asks for all that it needs at once,
// and may then give the stage back before it multiplies.
template <typename Panel>
struct LoadedStage {
  Panel panel;
  uint4 inputs[kStepsPerPanel / 2];

  __device__ LoadedStage(const std::byte* weights, int strip, InputTile input)
      : panel(weights, strip, threadIdx.x % kWarpSize) {
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; step += 2) inputs[step / 2] = input.load(0, step);
  }

  // Into two sums, so that no instruction waits for the one before it.
  __device__ void multiply(SumFragment& even, SumFragment& odd) const {
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; step += 2) {
      Fragment weights[2];
      panel.read(step, weights);
      const uint4 tokens = inputs[step / 2];
      multiply_add<__nv_bfloat16>(even, weights[0], tokens.x, tokens.y);
      multiply_add<__nv_bfloat16>(odd, weights[1], tokens.z, tokens.w);
    }
  }
};

// Weights are the left operand, so that a single token wastes only seven eighths of an instruction.
template <int Tokens, typename Panel>
__device__ void multiply_panel(SumFragment (&sums)[Tokens / 8], const Panel& panel, InputTile input,
                               int used_tokens) {
  if constexpr (!uses_warpgroups(Tokens)) {
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; step += 2) {
      Fragment weights[2];
      panel.read(step, weights);
#pragma unroll
      for (int i = 0; i < Tokens / 8; ++i) {
        if (8 * i >= kLeastFlexibleTokens && 8 * i >= used_tokens) break;
        const uint4 tokens = input.load(8 * i, step);
        multiply_add<__nv_bfloat16>(sums[i], weights[0], tokens.x, tokens.y);
        multiply_add<__nv_bfloat16>(sums[i], weights[1], tokens.z, tokens.w);
      }
    }
  } else {
    // One half of the panel is unpacked while the tensor cores work on the other.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment weights[kStepsPerSlab];
      panel.read(half * kStepsPerSlab, weights);
      panel.read(half * kStepsPerSlab + 2, weights + 2);
      warpgroup::pin(weights);
      warpgroup::begin();
#pragma unroll
      for (int step = 0; step < kStepsPerSlab; ++step)
        warpgroup::multiply_add<__nv_bfloat16, Tokens>(sums, weights[step],
                                                       input.slab(half).operand(0, 2 * step));
      warpgroup::commit();
      warpgroup::await<1>();
    }
  }
}

}  // namespace stoker::cuda
