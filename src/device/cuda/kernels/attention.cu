#include <algorithm>
#include <bit>

#include "device/cuda/kernels/attention_block.cuh"

namespace stoker::cuda {
namespace {

template <typename Rows>
__device__ void store_results(const RunningAttention<Rows>& state, const AttendArgs& args,
                              const AttentionWork& work, const QueryPlace (&places)[2],
                              const Partials& partials, int partial_base, int first_dim) {
  constexpr int kPairs = Rows::kDim / 8;
  const bool leads_row = threadIdx.x % 4 == 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = reduce_lanes<4>(state.total[half], Add{});
    const auto [present, token, head] = places[half];
    if (!present) continue;
    const int row = work.sequence.first_row + token;
    const int first_partial = partial_base + work.first_partial + token * work.pieces;
    if (leads_row && head == 0 && work.piece == 0) partials.of_row[row] = {work.pieces, first_partial};
    if (work.pieces > 1) {
      const size_t slot = size_t{1} * (first_partial + work.piece) * args.shape.heads + head;
      if (leads_row) partials.softmax[slot] = {state.peak[half], total};
      float* out = partials.out + slot * args.shape.head_dim;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if (const int dim = first_dim + Rows::dim_of_pair(i); dim < args.shape.head_dim)
          *reinterpret_cast<float2*>(out + dim) = Rows::output_pair(state.out, i, half);
      }
      continue;
    }
    const HeadOutput out(args, row, head);
    const float scale = 1 / total;
    __nv_bfloat162 gates[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) gates[i] = out.gates(first_dim + Rows::dim_of_pair(i));
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      out.store(first_dim + Rows::dim_of_pair(i), Rows::output_pair(state.out, i, half), scale, gates[i]);
  }
}

// The grid is [KV heads, blocks of the plan].
template <typename Pages>
__global__ __launch_bounds__(Pages::kWarps* kWarpSize) void attend_pieces(
    const __grid_constant__ Table table, const __grid_constant__ AttendArgs args, AttentionPlan plan,
    Partials partials, int partial_base) {
  using Rows = typename Pages::Rows;
  using Slices = typename Pages::Slices;
  admit_next_kernel();
  const AttentionWork work = find_work < /*SingleRows=*/Slices::kWarpsEach == 1 > (plan, blockIdx.y);
  const SequenceRows& sequence = work.sequence;
  if (sequence.rows == 0) return leave_idle();
  const QueryTile<Pages> tile{args, sequence, work.query_tile, plan.group};
  const QueryPlace places[] = {tile.place(0), tile.place(1)};
  const int rounds = tile.end_round() - tile.first_round();
  const int begin = uniform(tile.first_round() + rounds * work.piece / work.pieces);
  const int end = uniform(tile.first_round() + rounds * (work.piece + 1) / work.pieces);
  const auto common_keys = tile.common_keys();
  Pages pages(tile.keys_in(table, begin, end));
  const bool has_sinks = args.sinks != nullptr && work.piece == 0;
  const float sinks[] = {has_sinks ? args.sinks[places[0].head] : 0,
                         has_sinks ? args.sinks[places[1].head] : 0};

  await_earlier_kernels();
  pages.start();
  RunningAttention<Rows> state{
      .last_key = {tile.last_key_of(places[0].token), tile.last_key_of(places[1].token)}};
  load_queries(state, args, sequence.first_row, Slices::first_dim(), places);
  if (has_sinks) {
    state.add_sink(0, sinks[0] * kLog2E);
    state.add_sink(1, sinks[1] * kLog2E);
  }
#pragma unroll 1
  for (int round = begin; round < end; ++round)
    state.advance(pages, round, !common_keys.hold(round), args.window);
  store_results(state, args, work, places, partials, partial_base, Slices::first_dim());
}

// Four dimensions of a head's output, summed over some of its pieces.
struct JoinedPieces {
  float peak = kNoPeak;
  float total = 0;
  float4 sum = {};

  template <int Count>
  __device__ void add(const JoinedPieces (&others)[Count]) {
    float highest = peak;
#pragma unroll
    for (const JoinedPieces& other : others) highest = fmaxf(highest, other.peak);
    const float decay = fast_exp2(peak - highest);
    *this = {highest, total * decay, {sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay}};
#pragma unroll
    for (const JoinedPieces& other : others) {
      const float weight = fast_exp2(other.peak - peak);
      total += other.total * weight;
      sum = {sum.x + other.sum.x * weight, sum.y + other.sum.y * weight, sum.z + other.sum.z * weight,
             sum.w + other.sum.w * weight};
    }
  }
};

// The grid is [rows, slices]. A slice is kJoinDims dimensions of one head, and `Sharers` warps take its
// pieces in turns: few rows have many pieces each, and many rows have few.
template <int Sharers, int InFlight>
__global__ __launch_bounds__(kJoinWarps* kWarpSize,
                             4) void join_pieces(const __grid_constant__ AttendArgs args, Partials partials) {
  admit_next_kernel();
  const auto [heads, kv_heads, head_dim] = args.shape;
  const int row = blockIdx.x;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int slice = (blockIdx.y * kJoinWarps + warp) / Sharers;
  const int head = slice % heads;
  const int dim = slice / heads * kJoinDims + 4 * lane;
  const bool is_padding = row < args.decode_rows && args.sequences[row].rows == 0;
  await_earlier_kernels();
  const RowPieces pieces = partials.of_row[row];
  if (is_padding || pieces.count <= 1) return;

  const HeadOutput out(args, row, head);
  const __nv_bfloat162 gates[] = {out.gates(dim), out.gates(dim + 2)};
  JoinedPieces joined;
  for (int first = warp % Sharers; first < pieces.count && dim < head_dim; first += InFlight * Sharers) {
    JoinedPieces batch[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      const int piece = first + i * Sharers;
      const size_t slot = size_t{1} * (pieces.first + min(piece, pieces.count - 1)) * heads + head;
      const float2 softmax = partials.softmax[slot];
      batch[i] = {piece < pieces.count ? softmax.x : -INFINITY, softmax.y,
                  *reinterpret_cast<const float4*>(partials.out + slot * head_dim + dim)};
    }
    joined.add(batch);
  }
  if constexpr (Sharers > 1) {
    static_assert(Sharers == kJoinWarps);
    auto& of_others = *reinterpret_cast<JoinedPieces(*)[kWarpSize][Sharers - 1]>(shared_memory);
    if (warp > 0) of_others[lane][warp - 1] = joined;
    __syncthreads();
    if (warp > 0) return;
    joined.add(of_others[lane]);
  }
  out.store(dim, {joined.sum.x, joined.sum.y}, 1 / joined.total, gates[0]);
  out.store(dim + 2, {joined.sum.z, joined.sum.w}, 1 / joined.total, gates[1]);
}

template <int Sharers, int InFlight>
void launch_join(const Queue& queue, const AttendArgs& args, const Partials& partials, int rows) {
  const int slices = args.shape.heads * divide_up(args.shape.head_dim, kJoinDims);
  launch<join_pieces<Sharers, InFlight>>(
      queue,
      {dim3(rows, divide_up(slices * Sharers, kJoinWarps)), kJoinWarps * kWarpSize,
       (Sharers - 1) * kWarpSize * sizeof(JoinedPieces)},
      args, partials);
}

void join(const Queue& queue, const AttendArgs& args, const Partials& partials, int rows) {
  constexpr int kFewRows = 4;
  if (rows <= kFewRows) return launch_join<kJoinWarps, 13>(queue, args, partials, rows);
  launch_join<1, 8>(queue, args, partials, rows);
}

// Sequences with one row are bound by memory: lone warps, several to a multiprocessor. Pages of codes are
// smaller and need twice the instructions, so they take more warps.
int decode_blocks(const Queue& queue, const HeadShape& shape, KvType type) {
  const int per_multiprocessor = type == KvType::kHalf ? 3 : 6;
  return std::max(1, per_multiprocessor * queue.multiprocessors / shape.kv_heads);
}

// Long contexts are read a tenth faster with all of shared memory waiting for pages. Short ones lose by so
// many blocks, which start late and so delay the next kernel.
int long_decode_blocks(const Queue& queue, const HeadShape& shape, KvType type) {
  constexpr int kMostByRegisters = 8;
  const auto ring_bytes =
      static_cast<int>(3 * kv_page_bytes(1, std::bit_ceil<unsigned>(shape.head_dim), type));
  const int fitting = std::min(queue.shared_bytes_per_block / ring_bytes, kMostByRegisters);
  return std::max(fitting * queue.multiprocessors / shape.kv_heads, decode_blocks(queue, shape, type));
}

// Chunks are bound by the tensor cores: one large block to a multiprocessor, in waves.
int chunk_blocks(const Queue& queue, const HeadShape& shape) {
  return std::max(1, queue.multiprocessors / shape.kv_heads);
}

constexpr int kMostCutWaves = 3;

int most_decode_partials(const Queue& queue, const HeadShape& shape) {
  return std::max(2 * decode_blocks(queue, shape, KvType::kQ8),
                  long_decode_blocks(queue, shape, KvType::kQ4));
}

int shared_partials(const Queue& queue, const HeadShape& shape) {
  const int tokens_per_tile = divide_up(kChunkWarps * kWarpRows * shape.kv_heads, shape.heads);
  return most_decode_partials(queue, shape) + kMostCutWaves * chunk_blocks(queue, shape) * tokens_per_tile;
}

struct WorkspaceLayout {
  size_t softmax, out, end;
};

WorkspaceLayout layout_of(const Queue& queue, const HeadShape& shape, int tokens) {
  const size_t slots =
      size_t{1} * shape.heads * (shared_partials(queue, shape) + (queue.is_batch_invariant ? tokens : 0));
  const size_t softmax = round_up(tokens * sizeof(RowPieces), 256);
  const size_t out = softmax + round_up(slots * sizeof(float2), 256);
  return {softmax, out, out + slots * shape.head_dim * sizeof(float)};
}

Pass decode_pass(const Queue& queue, const AttendArgs& args) {
  const int group = args.shape.heads / args.shape.kv_heads;
  const int tiles = args.decode_rows * divide_up(group, kWarpRows);
  const int wanted = decode_blocks(queue, args.shape, args.pages.type);
  // Spare blocks make up for rounding each share down. Long contexts leave no room for those.
  const int blocks = args.decodes_long_contexts ? long_decode_blocks(queue, args.shape, args.pages.type)
                                                : wanted + std::min(tiles - 1, wanted);
  return {{.sequences = args.sequences,
           .sequence_count = args.decode_rows,
           .queries = kWarpRows,
           .keys = kPageTokens,
           .group = group,
           .window = args.window,
           .least_rounds = 2,
           .blocks = blocks,
           .blocks_if_long = blocks},
          tiles + blocks,
          0};
}

// Into how many pieces to cut each tile, so that the last wave leaves the fewest multiprocessors idle.
int best_pieces(int tiles, int wave) {
  int best = 1;
  for (int pieces = 2; tiles * pieces <= kMostCutWaves * wave; ++pieces) {
    const auto time = [&](int cuts) { return 1.0 * divide_up(tiles * cuts, wave) / cuts; };
    if (time(pieces) < 0.95 * time(best)) best = pieces;
  }
  return best;
}

Pass chunk_pass(const Queue& queue, const AttendArgs& args) {
  const int queries = kChunkWarps / slices_of(args.shape.head_dim) * kWarpRows;
  const int group = args.shape.heads / args.shape.kv_heads;
  const int count = args.sequence_count - args.decode_rows;
  const int tiles = divide_up((args.query.rows - args.decode_rows) * group, queries) + count - 1;
  const int wave = chunk_blocks(queue, args.shape);
  const int pieces = best_pieces(tiles, wave);
  // Among several chunks, one may have a far longer context than the others.
  const bool may_cut = pieces > 1 || (count > 1 && tiles <= kMostCutWaves * wave);
  const int blocks_if_long = may_cut ? std::max(wave, tiles * pieces) : 0;
  return {{.sequences = args.sequences + args.decode_rows,
           .sequence_count = count,
           .queries = queries,
           .keys = chunk_keys(queue.is_hopper, args.shape.head_dim),
           .group = group,
           .window = args.window,
           .least_rounds = 4,
           .blocks = may_cut ? wave : 0,
           .blocks_if_long = blocks_if_long},
          tiles + blocks_if_long,
          most_decode_partials(queue, args.shape)};
}

// Each row has one partial result of its own, and the sequences that are cut share the others.
Pass segment_pass(const Queue& queue, AttendArgs args, int tokens) {
  args.decode_rows = 0;
  Pass pass = chunk_pass(queue, args);
  pass.plan.least_rounds = kLeastSegmentRounds;
  pass.plan.segment_partials = shared_partials(queue, args.shape);
  pass.partial_base = tokens;
  return pass;
}

void run_pass(const Queue& queue, const AttendArgs& args, const Pass& pass, const Partials& partials) {
  const auto run = [&]<typename Pages>() {
    launch_pass<Pages, attend_pieces<Pages>>(queue, args, pass, partials);
  };
  visit_heads(args, [&]<int Dim, KvType Type>() {
    using DecodePages =
        std::conditional_t<Type == KvType::kHalf, HalfPages<Dim, kPageTokens, slices_of(Dim), false>,
                           CodedPages<Dim, Type>>;
    if (pass.plan.queries == kWarpRows) return run.template operator()<DecodePages>();
    queue.is_hopper ? run.template operator()<ChunkPages<Dim, true, Type>>()
                    : run.template operator()<ChunkPages<Dim, false, Type>>();
  });
}

}  // namespace

size_t attention_workspace_bytes(const Queue& queue, const HeadShape& shape, int tokens) {
  return shape.heads > 0 ? layout_of(queue, shape, tokens).end : 0;
}

void attend(const Queue& queue, const AttendArgs& args, std::byte* workspace, int tokens) {
  const WorkspaceLayout layout = layout_of(queue, args.shape, tokens);
  const Partials partials{reinterpret_cast<RowPieces*>(workspace),
                          reinterpret_cast<float2*>(workspace + layout.softmax),
                          reinterpret_cast<float*>(workspace + layout.out)};
  if (queue.is_batch_invariant)
    return attend_by_segments(queue, args, segment_pass(queue, args, tokens), partials);
  int rows_to_join = args.decode_rows;
  if (args.decode_rows > 0) run_pass(queue, args, decode_pass(queue, args), partials);
  if (args.sequence_count > args.decode_rows) {
    const Pass pass = chunk_pass(queue, args);
    run_pass(queue, args, pass, partials);
    if (pass.plan.blocks > 0) rows_to_join = args.query.rows;
  }
  if (rows_to_join > 0) join(queue, args, partials, rows_to_join);
}

}  // namespace stoker::cuda
