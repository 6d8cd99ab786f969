#pragma once

#include <algorithm>

#include "device/cuda/kernels/product.h"
#include "device/cuda/kernels/product_panels.cuh"

// What one block of the fused product does, and what it needs to be launched.
namespace stoker::cuda {

// Four warps sum each row of panels. After them come those that fetch the weights, and then the input.
constexpr int block_threads(int panels, bool is_hopper) {
  return (panels * kStripsPerPanel + 2 * fetchers(is_hopper)) * kWarpSize;
}

constexpr int most_block_threads(int tokens) {
  return block_threads(most_product_panels(tokens, warpgroup::kAvailable), warpgroup::kAvailable);
}

struct Operands {
  Table input;
  Table dense_weights;
};

// What one block does: up to `Tokens` tokens, some rows of panels, and one part of the inputs.
struct Slice {
  std::byte* weights;
  int first_token;
  int end_token;
  int first_panel_row;
  int first_depth;
  int depth;  // In panels along the inputs.
  int part;   // Of the sums.
};

// The grid is [tiles of tokens, rows of panels, parts]. Where parts are folded, tokens may be too many for
// L2, and the last dimension counts bands of them instead.
__device__ inline Slice dense_share(const ProductArgs& args) {
  const int tokens = args.shape.tokens;
  const int parts = args.shape.is_folded ? 1 : gridDim.z;
  const int part = args.shape.is_folded ? 0 : blockIdx.z;
  const int band = args.shape.is_folded ? blockIdx.z : 0;
  const int depth = divide_up(args.weights.inputs, kPanelDepth);
  const int first_depth = depth * part / parts;
  const int end_depth = depth * (part + 1) / parts;
  const int first_token = (band * gridDim.x + blockIdx.x) * tokens;
  return {.weights = args.weights.data,
          .first_token = first_token,
          .end_token = min(first_token + tokens, args.input.rows),
          .first_panel_row = (static_cast<int>(blockIdx.y) - args.first_block) * args.shape.panels,
          .first_depth = first_depth,
          .depth = end_depth - first_depth,
          .part = part};
}

// Here the grid is transposed, since all of the tokens would not stay in L2.
__device__ inline Slice expert_share(const ProductArgs& args) {
  if (!args.follows_sibling) await_earlier_kernels();
  const ExpertTile tile = args.grouping.tiles[blockIdx.y];
  const std::byte* weights = args.matrix == ExpertMatrix::kGate ? tile.weights.gate
                             : args.matrix == ExpertMatrix::kUp ? tile.weights.up
                                                                : tile.weights.down;
  return {const_cast<std::byte*>(weights),
          tile.first_row,
          tile.first_row + tile.rows,
          static_cast<int>(blockIdx.x) * args.shape.panels,
          0,
          divide_up(args.weights.inputs, kPanelDepth),
          0};
}

constexpr int input_bytes(int tokens) { return tokens * kPanelDepth * sizeof(__nv_bfloat16); }

template <typename Panel>
constexpr int stage_bytes(int tokens, int panels) {
  static_assert(kStageBarrierBytes == Ring::kBytesPerStage + sizeof(uint64_t));
  return input_bytes(tokens) + panels * Panel::kBytes + kStageBarrierBytes;
}

static_assert(2 * stage_bytes<DensePanel>(kMostNarrowTokens, 2) <= kLeastSharedBytes);

// Shared memory holds the input tiles of all stages, then their panels, then the ring's barriers, and then
// those at which throttled weights land.
template <typename Panel, int Tokens>
struct Stages {
  int count;
  int panels;
  int tokens;  // At most Tokens.

  __device__ InputTile input_in(int stage) const {
    return {shared_address(shared_memory) + stage * input_bytes(tokens), tokens};
  }

  __device__ std::byte* panel_in(int stage, int panel) const {
    return shared_memory + count * input_bytes(tokens) + (stage * panels + panel) * Panel::kBytes;
  }

  __device__ uint32_t ring_barriers() const { return shared_address(panel_in(count, 0)); }

  __device__ Barrier landed(int stage) const {
    return {ring_barriers() + count * Ring::kBytesPerStage + stage * uint32_t{sizeof(uint64_t)}};
  }
};

constexpr int kThrottledBytes = 32 << 10;  // Under way for each block: just enough to keep memory busy.

constexpr bool may_throttle(int tokens) { return warpgroup::kAvailable && tokens <= kMostThrottledTokens; }

// By one warp of each block, until the block has read its `last` stage. The pace is two thirds of
// memory's, so that no queue builds up before the loads of the kernels that are running.
__device__ inline void prefetch_weights(const Prefetch& next, const Ring& ring, RingPlace last) {
  constexpr int kBytesPerCycle = 1024;
  const int blocks = gridDim.x * gridDim.y * gridDim.z;
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int own = next.count / blocks;
  const uint32_t start = clock();
  const uint32_t cycles_apart = blocks * Prefetch::kPieceBytes / kBytesPerCycle;
  for (int asked = 0; asked < own && !uniform(ring.is_released(last)); __nanosleep(100)) {
    const int due = min(own, uniform(1 + (static_cast<uint32_t>(clock()) - start) / cycles_apart));
    for (int piece = asked + threadIdx.x % kWarpSize; piece < due; piece += kWarpSize)
      prefetch_bytes(next.data + size_t{1} * (block * own + piece) * next.stride, Prefetch::kPieceBytes);
    asked = due;
  }
}

// Fills the ring while the kernels before this one still run. To ask for all of it at once would queue
// microseconds of loads, ahead of those kernels' and of this block's own input. So the first lap may be
// throttled. Panels past the matrix's end are left as they are, since their sums are dropped.
template <typename Panel, int Tokens>
__device__ void fetch_weights(const Stages<Panel, Tokens>& stages, const Ring& ring, const Slice& share,
                              const ProductArgs& args, const Table& dense, int fetcher) {
  Weights weights = args.weights;
  weights.data = share.weights;
  const int rows = min(stages.panels, divide_up(weights.rows, kPanelRows) - share.first_panel_row);
  const bool is_only_reader = args.grouping.tiles != nullptr
                                  ? share.end_token - share.first_token < stages.tokens
                                  : args.input.rows <= stages.tokens;
  typename Panel::Source source(weights, dense,
                                {share.first_panel_row, rows, share.first_depth,
                                 is_only_reader ? Reuse::kOnce : Reuse::kAgain, fetcher});
  // Throttled stages land at barriers of their own, and this warp passes the news on.
  const int throttled = may_throttle(Tokens) && args.shape.is_throttled ? min(stages.count, share.depth) : 0;
  const int ahead = min(max(kThrottledBytes / (stages.panels * Panel::kBytes), 2), throttled);
  const auto pass_on = [&](int stage) {
    stages.landed(stage).await(0);
    ring.close(stage);
  };
  RingPlace place;
  RingPlace last;
#pragma unroll 1
  for (int i = 0; i < share.depth; ++i, last = place, place = ring.next(place)) {
    if (i >= ahead && i - ahead < throttled) pass_on(i - ahead);
    const Fill fill = i < throttled ? Fill(stages.landed(i)) : ring.fill(place);
    source.fetch_next(fill, shared_address(stages.panel_in(place.stage, 0)));
    fill.close();
  }
  for (int stage = share.depth - ahead; stage < throttled; ++stage) pass_on(stage);
  if (may_throttle(Tokens) && args.prefetch.count > 0) prefetch_weights(args.prefetch, ring, last);
}

template <typename Panel, int Tokens>
__device__ void fetch_input(const Stages<Panel, Tokens>& stages, const Ring& ring, const Slice& share,
                            const Table& input, bool follows_sibling, int fetcher) {
  prepare(input);
  // A sibling admits this kernel only after its own wait, so the input is ready.
  if (!follows_sibling) await_earlier_kernels();
  admit_next_kernel();
  Fill::Corner from{uniform(share.first_token), share.first_depth * kPanelDepth + fetcher * kSlabColumns};
  RingPlace place;
#pragma unroll 1
  for (int i = 0; i < share.depth; ++i, place = ring.next(place)) {
    const Fill fill = ring.fill(place);
#pragma unroll
    for (int slab = 0; slab < kPanelDepth / kSlabColumns;
         slab += kFetchers, from.column += kFetchers * kSlabColumns) {
      fill.rows<kSlabColumns>(stages.input_in(place.stage).slab(slab + fetcher), 0, stages.tokens, input,
                              from, Reuse::kAgain);
    }
    fill.close();
  }
  // Whoever waits for this kernel must find the sibling finished too.
  if (follows_sibling) await_earlier_kernels();
}

template <typename Panel, int Tokens>
__device__ void sum_panels(SumFragment (&sums)[Tokens / 8], const Stages<Panel, Tokens>& stages,
                           const Ring& ring, RingPlace& place, int depth, int warp, int used_tokens) {
  constexpr bool kAsynchronous = uses_warpgroups(Tokens);
  const int lane = threadIdx.x % kWarpSize;
  if constexpr (kAsynchronous) warpgroup::pin(sums);
  int previous_stage = 0;
#pragma unroll 1
  for (int i = 0; i < depth; ++i, place = ring.next(place)) {
    ring.await(place);
    const Panel panel(stages.panel_in(place.stage, warp / kStripsPerPanel), warp % kStripsPerPanel, lane);
    multiply_panel<Tokens>(sums, panel, stages.input_in(place.stage), used_tokens);
    if (!kAsynchronous) ring.release_after_loads(place.stage);
    if (kAsynchronous && i > 0) ring.release(previous_stage);
    previous_stage = place.stage;
  }
  if constexpr (kAsynchronous) {
    warpgroup::await<0>();
    warpgroup::pin(sums);
    ring.release(previous_stage);
  }
}

template <bool InOrder, typename Panel>
__device__ void sum_for_few_tokens(SumFragment& sum, const Stages<Panel, kLeastProductTokens>& stages,
                                   const Ring& ring, int depth, int warp) {
  SumFragment other = {};
  RingPlace place;
#pragma unroll 1
  for (int i = 0; i < depth; ++i, place = ring.next(place)) {
    ring.await(place);
    const LoadedStage<Panel> loaded(stages.panel_in(place.stage, warp / kStripsPerPanel),
                                    warp % kStripsPerPanel, stages.input_in(place.stage));
    ring.release_after_loads(place.stage);
    loaded.multiply(sum, InOrder ? sum : other);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sum[i] += other[i];
}

template <bool Adds, int Fragments>
__device__ void store_floats(const SumFragment (&sums)[Fragments], float scale, const ProductArgs& args,
                             const Slice& share, int strip_row) {
  const int lane = threadIdx.x % kWarpSize;
  int first_row = strip_row + lane / 4;
  int first_token = share.first_token + lane % 4 * 2;
  int columns = args.sum_columns;
  // Or all addresses would be worked out before the loop over parts, and spill the registers.
  asm volatile("" : "+r"(first_row), "+r"(first_token), "+r"(columns));
  float* first = static_cast<float*>(args.sums) +
                 (size_t{1} * share.part * args.input.rows + first_token) * columns + first_row;
#pragma unroll
  for (int i = 0; i < Fragments; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int token = 8 * i + j % 2;
      const int row = j / 2 * 8;
      if (first_token + token >= share.end_token || first_row + row >= args.weights.rows) continue;
      float* place = first + token * columns + row;
      if constexpr (Adds) {
        atomicAdd(place, sums[i][j] * scale);  // No other thread comes here, but this needs no answer.
      } else {
        *place = sums[i][j] * scale;
      }
    }
  }
}

// After transposing, a lane has two neighbouring rows of one token.
template <int Fragments>
__device__ void store_for_experts(const SumFragment (&sums)[Fragments], float scale, const ProductArgs& args,
                                  const Slice& share, int strip_row) {
  const int lane = threadIdx.x % kWarpSize;
  float biases[2] = {};
  if (args.expert_biases != nullptr) {
    const float* of_expert = args.expert_biases + args.grouping.tiles[blockIdx.y].expert * args.weights.rows;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      biases[half] = of_expert[min(strip_row + 8 * half + lane / 4, args.weights.rows - 1)];
  }
  RowDestination destinations[Fragments];
#pragma unroll
  for (int i = 0; i < Fragments; ++i) {
    const int token = min(share.first_token + 8 * i + lane / 4, share.end_token - 1);
    destinations[i] =
        args.matrix == ExpertMatrix::kDown ? args.grouping.destinations[token] : RowDestination{token, 1};
  }
#pragma unroll
  for (int i = 0; i < Fragments; ++i) {
    auto* out = static_cast<__nv_bfloat16*>(args.sums) + size_t{1} * destinations[i].row * args.sum_columns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t pair = transpose(bits_of(__floats2bfloat162_rn(
          sums[i][2 * half] * scale + biases[half], sums[i][2 * half + 1] * scale + biases[half])));
      const float2 numbers = __bfloat1622float2(pair_of<__nv_bfloat162>(pair));
      const int row = strip_row + 8 * half + lane % 4 * 2;
      if (share.first_token + 8 * i + lane / 4 < share.end_token && row < args.weights.rows) {
        *reinterpret_cast<__nv_bfloat162*>(out + row) =
            __floats2bfloat162_rn(numbers.x * destinations[i].weight, numbers.y * destinations[i].weight);
      }
    }
  }
}

template <typename Panel, int Tokens>
__device__ void multiply_slice(const Operands& operands, const ProductArgs& args, int stage_count) {
  constexpr bool kIsFlexible = Tokens == kMostFlexibleTokens && !warpgroup::kAvailable;
  const Stages<Panel, Tokens> stages{stage_count, args.shape.panels,
                                     kIsFlexible ? args.shape.tokens : Tokens};
  const int strips = stages.panels * kStripsPerPanel;
  if (may_throttle(Tokens) && own_stage() < stage_count) stages.landed(own_stage()).init(1);
  const Ring ring(stages.ring_barriers(), stage_count, 2 * kFetchers, strips);
  const bool for_experts = Tokens <= kMostExpertTokens && args.grouping.tiles != nullptr;
  const Slice share = for_experts ? expert_share(args) : dense_share(args);
  const int used_tokens = uniform(share.end_token - share.first_token);
  if (used_tokens <= 0) return;

  const int warp = uniform_warp_index();
  const int fetcher = (warp - strips) & (kFetchers - 1);
  if (warp >= strips + kFetchers)
    return fetch_input(stages, ring, share, operands.input, args.follows_sibling, fetcher);
  if (warp >= strips) return fetch_weights(stages, ring, share, args, operands.dense_weights, fetcher);
  if constexpr (Panel::kHasTable) {
    Panel::prepare_table(strips * kWarpSize);
    asm volatile("bar.sync 1, %0;" ::"r"(strips * kWarpSize) : "memory");  // Without the fetching warps.
  }
  const int strip_row = share.first_panel_row * kPanelRows + warp * kStripRows;
  const int parts = Tokens > kMostUnfoldedTokens && args.shape.is_folded ? args.shape.parts : 1;
  SumFragment folded[Tokens / 8];
  RingPlace place;
#pragma unroll 1
  for (int part = 0; part < parts; ++part) {
    const int depth = share.depth * (part + 1) / parts - share.depth * part / parts;
    SumFragment sums[Tokens / 8];  // With `= {}`, nvcc may put wide ones into local memory.
#pragma unroll
    for (SumFragment& sum : sums) sum[0] = sum[1] = sum[2] = sum[3] = 0;
    if constexpr (Tokens == kLeastProductTokens && Panel::kIsInRegisters) {
      args.in_order ? sum_for_few_tokens<true>(sums[0], stages, ring, depth, warp)
                    : sum_for_few_tokens<false>(sums[0], stages, ring, depth, warp);
    } else {
      sum_panels(sums, stages, ring, place, depth, warp, used_tokens);
    }
    if (for_experts) return store_for_experts(sums, Panel::kRestore, args, share, strip_row);
    if constexpr (Tokens == kRegisterFoldTokens) {
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i) {
        float& total = folded[i / 4][i % 4];
        total = fmaf(sums[i / 4][i % 4], Panel::kRestore, part == 0 ? 0 : total);
      }
    } else {
      part == 0 ? store_floats<false>(sums, Panel::kRestore, args, share, strip_row)
                : store_floats<true>(sums, Panel::kRestore, args, share, strip_row);
    }
  }
  if constexpr (Tokens == kRegisterFoldTokens) store_floats<false>(folded, 1, args, share, strip_row);
}

inline Table input_table(const Queue& queue, const ProductArgs& args) {
  return make_table(queue, args.input.data, args.input.rows, args.input.columns, args.shape.tokens);
}

inline Table weights_table(const Queue& queue, const Weights& row_major) {
  const int byte_pairs = static_cast<int>(stored_bytes(row_major.type, row_major.inputs) / 2);
  return make_table(queue, row_major.data, row_major.rows, byte_pairs, kPanelRows);
}

struct RingSize {
  int stages;
  int bytes;
};

template <typename Panel>
RingSize ring_size(const Queue& queue, const ProductShape& shape, int most_stages = kWarpSize) {
  const int bytes = stage_bytes<Panel>(shape.tokens, shape.panels);
  constexpr int kTableBytes = Panel::kHasTable ? kGridTableBytes : 0;
  const int wanted = std::max(std::min((shape.shared_bytes - kTableBytes) / bytes, most_stages), 2);
  const int stages = std::min({wanted, kWarpSize, (queue.shared_bytes_per_block - kTableBytes) / bytes});
  return {stages, stages * bytes};
}

}  // namespace stoker::cuda
