#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "device/cuda/kernels/packed.cuh"
#include "device/cuda/kernels/product.h"
#include "device/cuda/kernels/ring.cuh"

namespace stoker::cuda {
namespace {

// As many as the registers allow.
constexpr int most_panels(int tokens) { return tokens <= 64 ? 4 : 2; }

// Four warps sum each row of panels; one more fetches the weights, and the last the input.
constexpr int kFetchingWarps = 2;
constexpr int block_threads(int panels) { return (panels * kStripsPerPanel + kFetchingWarps) * kWarpSize; }

// Warps that multiply alone each read the whole input tile, and shared memory cannot keep up with many tokens.
constexpr bool uses_warpgroups(int tokens) { return warpgroup::kAvailable && tokens > 8; }

struct Operands {
  Table input;
  Table dense_weights;
};

// Where a block's weights are: `rows` rows of panels from `first_row` on, starting at `first_depth`.
struct PanelRange {
  int first_row;
  int rows;
  int first_depth;
  Reuse reuse;
};

template <typename Block>
struct PackedPanel : StripReader<Block> {
  static constexpr int kBytes = kStripsPerPanel * Strip<Block>::kBytes;

  // One warp keeps memory busy only if it has next to nothing to calculate, so addresses just move on.
  struct Source {
    __device__ Source(const Weights& weights, const Table& /*dense*/, const PanelRange& panels)
        : range(panels),
          next(strip_of<Block>(weights, panels.first_row * kStripsPerPanel, panels.first_depth)),
          row_bytes(divide_up(weights.inputs, kPanelDepth) * kBytes) {}

    __device__ void fetch_next(const Fill& fill, uint32_t destination) {
      const std::byte* panel = next;
#pragma unroll 1
      for (int row = 0; row < range.rows; ++row, panel += row_bytes, destination += kBytes) {
        fill.bytes(destination, panel, kBytes, range.reuse);
      }
      next += kBytes;
    }

    PanelRange range;
    const std::byte* next;
    int row_bytes;
  };

  __device__ PackedPanel(const std::byte* panel, int strip, int lane)
      : StripReader<Block>(panel + strip * Strip<Block>::kBytes, lane) {}
};

struct DensePanel {
  static constexpr int kBytes = kPanelRows * kPanelDepth * sizeof(__nv_bfloat16);
  static constexpr float kRestore = 1;

  struct Source {
    __device__ Source(const Weights& /*weights*/, const Table& dense, const PanelRange& panels)
        : range(panels), table(dense), column(panels.first_depth * kPanelDepth) {}

    __device__ void fetch_next(const Fill& fill, uint32_t destination) {
#pragma unroll 1
      for (int row = range.first_row; row < range.first_row + range.rows; ++row, destination += kBytes) {
        fill.rows<kPanelRows, kPanelDepth>(Tile<kPanelRows>{destination}, 0, table, {row * kPanelRows, column}, range.reuse);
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

// Weights are the left operand, so that a single token wastes only seven eighths of an instruction.
template <int Tokens, typename Panel>
__device__ void multiply_panel(SumFragment (&sums)[Tokens / 8], const Panel& panel, Tile<Tokens> input) {
  if constexpr (!uses_warpgroups(Tokens)) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; step += 2) {
      Fragment weights[2];
      panel.read(step, weights);
#pragma unroll
      for (int i = 0; i < Tokens / 8; ++i) {
        const uint4 tokens = load_matrices(input.chunk(8 * i + lane % 8, 2 * step + lane / 8));
        multiply_add<__nv_bfloat16>(sums[i], weights[0], tokens.x, tokens.y);
        multiply_add<__nv_bfloat16>(sums[i], weights[1], tokens.z, tokens.w);
      }
    }
  } else {
    // One half of the panel is unpacked while the tensor cores work on the other.
    constexpr int kSteps = kStepsPerPanel / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment weights[kSteps];
      panel.read(half * kSteps, weights);
      panel.read(half * kSteps + 2, weights + 2);
      warpgroup::pin(weights);
      warpgroup::begin();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        warpgroup::multiply_add<__nv_bfloat16, Tokens>(sums, weights[step], input.operand(0, 2 * (half * kSteps + step)));
      }
      warpgroup::commit();
      warpgroup::await<1>();
    }
  }
}

// What one block does: `Tokens` tokens, one row of panels per four warps, and one part of the inputs. Its
// shared memory holds the input tiles of all stages, then their panels, then the ring's barriers.
template <typename Panel, int Tokens>
struct BlockWork {
  static constexpr int kInputBytes = Tokens * kPanelDepth * sizeof(__nv_bfloat16);

  int stages;
  int panels;
  int first_depth;
  int count;  // Of panels along the inputs.

  __device__ Tile<Tokens> input_in(int stage) const { return {shared_address(shared_memory) + stage * kInputBytes}; }

  __device__ std::byte* panel_in(int stage, int panel) const {
    return shared_memory + stages * kInputBytes + (stage * panels + panel) * Panel::kBytes;
  }
};

// Fills the ring while the kernels before this one still run. Panels past the matrix's end are left as they
// are, since their sums are dropped.
template <typename Panel, int Tokens>
__device__ void fetch_weights(const BlockWork<Panel, Tokens>& work, const Ring& ring, const Weights& weights, const Table& dense) {
  const int first_row = blockIdx.y * work.panels;
  const int rows = min(work.panels, divide_up(weights.rows, kPanelRows) - first_row);
  typename Panel::Source source(weights, dense, {first_row, rows, work.first_depth, gridDim.x == 1 ? Reuse::kOnce : Reuse::kAgain});
  RingPlace place;
#pragma unroll 1
  for (int i = 0; i < work.count; ++i, place = ring.next(place)) {
    const Fill fill = ring.fill(place);
    source.fetch_next(fill, shared_address(work.panel_in(place.stage, 0)));
    fill.close();
  }
}

template <typename Panel, int Tokens>
__device__ void fetch_input(const BlockWork<Panel, Tokens>& work, const Ring& ring, const Table& input, bool follows_sibling) {
  prepare(input);
  // A sibling admits this kernel only after its own wait, so the input is ready.
  if (!follows_sibling) await_earlier_kernels();
  admit_next_kernel();
  Fill::Corner from{uniform(blockIdx.x * Tokens), work.first_depth * kPanelDepth};
  RingPlace place;
#pragma unroll 1
  for (int i = 0; i < work.count; ++i, place = ring.next(place), from.column += kPanelDepth) {
    const Fill fill = ring.fill(place);
    fill.rows<Tokens, kPanelDepth>(work.input_in(place.stage), 0, input, from, Reuse::kAgain);
    fill.close();
  }
  // Whoever waits for this kernel must find the sibling finished too.
  if (follows_sibling) await_earlier_kernels();
}

template <typename Panel, int Tokens>
__device__ void sum_panels(const BlockWork<Panel, Tokens>& work, const Ring& ring, const ProductArgs& args, int warp) {
  constexpr bool kAsynchronous = uses_warpgroups(Tokens);
  const int lane = threadIdx.x % kWarpSize;
  SumFragment sums[Tokens / 8] = {};
  if constexpr (kAsynchronous) warpgroup::pin(sums);
  RingPlace place;
  int previous_stage = 0;
#pragma unroll 1
  for (int i = 0; i < work.count; ++i, place = ring.next(place)) {
    ring.await(place);
    multiply_panel(sums, Panel(work.panel_in(place.stage, warp / kStripsPerPanel), warp % kStripsPerPanel, lane),
                   work.input_in(place.stage));
    if (!kAsynchronous || i > 0) ring.release(kAsynchronous ? previous_stage : place.stage);
    previous_stage = place.stage;
  }
  if constexpr (kAsynchronous) {
    warpgroup::await<0>();
    warpgroup::pin(sums);
  }

  const int first_row = blockIdx.y * work.panels * kPanelRows + warp * kStripRows + lane / 4;
  const int first_token = blockIdx.x * Tokens + lane % 4 * 2;
  float* first = args.sums + (size_t{blockIdx.z} * args.input.rows + first_token) * args.sum_columns + first_row;
#pragma unroll
  for (int i = 0; i < Tokens / 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int token = 8 * i + j % 2;
      const int row = j / 2 * 8;
      if (first_token + token < args.input.rows && first_row + row < args.weights.rows) {
        first[token * args.sum_columns + row] = sums[i][j] * Panel::kRestore;
      }
    }
  }
}

template <typename Panel, int Tokens>
__global__ __launch_bounds__(block_threads(most_panels(Tokens)), 1) void multiply_panels(
    const __grid_constant__ Operands operands, ProductArgs args, int stages) {
  const int depth = divide_up(args.weights.inputs, kPanelDepth);
  const int first_depth = depth * blockIdx.z / args.shape.parts;
  const int end_depth = depth * (blockIdx.z + 1) / args.shape.parts;
  const int panels = args.shape.panels;
  const BlockWork<Panel, Tokens> work{stages, panels, first_depth, end_depth - first_depth};
  const Ring ring(shared_address(work.panel_in(stages, 0)), stages, kFetchingWarps, panels * kStripsPerPanel);
  const int warp = uniform_warp_index();
  if (warp < panels * kStripsPerPanel) {
    sum_panels(work, ring, args, warp);
  } else if (warp == panels * kStripsPerPanel) {
    fetch_weights(work, ring, args.weights, operands.dense_weights);
  } else {
    fetch_input(work, ring, operands.input, args.follows_sibling);
  }
}

template <typename Panel, int Tokens = 8>
void launch_product(const Queue& queue, const ProductArgs& args) {
  const auto [tokens, panels, parts] = args.shape;
  if constexpr (Tokens < 128) {
    if (tokens > Tokens) return launch_product<Panel, 2 * Tokens>(queue, args);
  }
  Operands operands{make_table(queue, args.input.data, args.input.rows, args.input.columns, Tokens)};
  if constexpr (std::is_same_v<Panel, DensePanel>) {
    operands.dense_weights = make_table(queue, args.weights.data, args.weights.rows, args.weights.inputs, kPanelRows);
  }
  const int stage_bytes = BlockWork<Panel, Tokens>::kInputBytes + panels * Panel::kBytes + Ring::kBytesPerStage;
  const int stages = std::min({std::max(tune("T_MINST", 3), tune("T_SMEM", Tokens > 64 ? 227 : 148) * 1024 / stage_bytes), 32, queue.shared_bytes_per_block / stage_bytes});
  const dim3 grid(divide_up(args.input.rows, tokens), divide_up(args.weights.rows, panels * kPanelRows), parts);
  launch<multiply_panels<Panel, Tokens>>(queue, {grid, block_threads(panels), stages * stage_bytes},
                                         operands, args, stages);
}

}  // namespace

ProductShape product_shape(const Queue& queue, int tokens, int outputs, int inputs, int most_parts) {
  const int block_tokens = tune("T_TOKENS", std::clamp<int>(std::bit_ceil<unsigned>(tokens), 8, queue.is_hopper ? 128 : 32));
  const int depth = divide_up(inputs, kPanelDepth);
  ProductShape best{};
  int least_cost = INT_MAX;
  for (int panels = std::min(tune("T_MAXP", 4), most_panels(block_tokens)); panels >= tune("T_MINP", 2); --panels) {
    const int blocks = divide_up(tokens, block_tokens) * divide_up(outputs, panels * kPanelRows);
    const int parts = std::clamp(queue.multiprocessors / blocks, 1, std::min(most_parts, depth));
    const int waves = divide_up(blocks * parts, queue.multiprocessors);
    const int cost = waves * (panels * divide_up(depth, parts) + 4) + parts * tune("T_PC", 1);
    if (cost < least_cost) {
      least_cost = cost;
      best = {block_tokens, panels, parts};
    }
  }
  return best;
}

void product(const Queue& queue, const ProductArgs& args) {
  if (args.weights.type == DType::kBF16) return launch_product<DensePanel>(queue, args);
  visit_block_type(args.weights.type, [&]<typename Block>(std::type_identity<Block>) {
    launch_product<PackedPanel<Block>>(queue, args);
  });
}

}  // namespace stoker::cuda
