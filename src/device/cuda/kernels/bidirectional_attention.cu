#include "base/arithmetic.h"
#include "device/cuda/kernels/attention_round.cuh"
#include "device/cuda/kernels/attention_tiles.cuh"
#include "device/cuda/kernels/bidirectional_attention.h"

// An encoder's attention. A block takes queries of one head of one sequence, 16 to a warp, through the same
// rounds as causal attention. Only the keys and values come from packed rows, and not from pages.
namespace stoker::cuda {
namespace {

using Number = __nv_bfloat16;

constexpr int kThreads = warpgroup::kThreads;
constexpr int kWarpQueries = 16;
constexpr int kBlockQueries = kThreads / kWarpSize * kWarpQueries;
constexpr int kRoundKeys = 64;

// A head's keys and values on their way through shared memory. Those of the next round are copied while this
// round's are used. Heads are padded with zeros to `Dim` dimensions.
template <int Dim>
struct PackedRows {
  using Rows = HalfRows<Dim, kRoundKeys, warpgroup::kAvailable && Dim >= 64, Number>;
  using Slices = HeadSlices<Dim, kRoundKeys, kThreads / kWarpSize>;
  static constexpr int kTileBytes = divide_up(Dim, kSlabColumns) * Tile<kRoundKeys>::kSlabBytes;
  static constexpr int kSharedBytes = 4 * kTileBytes;

  const Number* first_key;
  int to_value;  // From a token's key.
  int stride;
  int length;
  int head_dim;

  __device__ void start_copies(int round) const {
    constexpr int kRowChunks = Dim / kChunkNumbers;
#pragma unroll
    for (int turn = 0; turn < kRoundKeys * kRowChunks / kThreads; ++turn) {
      const int index = turn * kThreads + threadIdx.x;
      const int row = index / kRowChunks;
      const int chunk = index % kRowChunks;
      const int token = round * kRoundKeys + row;
      const bool is_present = token < length && chunk * kChunkNumbers < head_dim;
      const Number* key = first_key + (is_present ? ptrdiff_t{token} * stride + chunk * kChunkNumbers : 0);
      start_chunk_copy(tile(round, 0).chunk(row, chunk), key, is_present);
      start_chunk_copy(tile(round, 1).chunk(row, chunk), key + to_value, is_present);
    }
  }

  // Past the barrier, all warps are done with the round before, whose tiles the next one takes.
  __device__ Rows keys(int round) const {
    finish_chunk_copies();
    if constexpr (Rows::kAsynchronous) warpgroup::publish_stores();
    __syncthreads();
    if ((round + 1) * kRoundKeys < length) start_copies(round + 1);
    return {tile(round, 0)};
  }

  __device__ Rows values(int round) const { return {tile(round, 1)}; }
  __device__ void look_ahead(int /*round*/) const {}
  __device__ void release() const {}

  __device__ static Tile<kRoundKeys> tile(int round, int part) {
    return {shared_address(shared_memory) + (round % 2 * 2 + part) * kTileBytes};
  }
};

// Scaled, so that scores come out in powers of two.
__device__ uint32_t load_query_pair(const Number* query, int dim, int head_dim) {
  if (dim >= head_dim) return 0;
  const float2 pair = __bfloat1622float2(*reinterpret_cast<const __nv_bfloat162*>(query + dim));
  return round_pair<Number>(pair.x * query_scale(head_dim), pair.y * query_scale(head_dim));
}

template <int Dim>
__global__ __launch_bounds__(kThreads, warpgroup::kAvailable
                                           ? 3
                                           : 2) void attend_both_ways(AttendBidirectionalArgs args) {
  using Rows = typename PackedRows<Dim>::Rows;
  admit_next_kernel();
  await_earlier_kernels();
  const SequenceRows own = args.sequences[blockIdx.z];
  const int first_query = blockIdx.x * kBlockQueries;
  if (first_query >= own.rows) return;
  const int width = args.out.columns;
  const ptrdiff_t stride = args.qkv.columns;
  const Number* head =
      static_cast<const Number*>(args.qkv.data) + own.first_row * stride + blockIdx.y * args.head_dim;
  PackedRows<Dim> packed{head + width, width, args.qkv.columns, own.length, args.head_dim};
  packed.start_copies(0);

  // A lane has a part in two queries, 8 apart. Those past the sequence's end repeat its last.
  const int query = first_query + threadIdx.x / kWarpSize * kWarpQueries + threadIdx.x % kWarpSize / 4;
  const auto query_pair = [&](int half, int pair) {
    return load_query_pair(head + min(query + 8 * half, own.rows - 1) * stride, Rows::dim_of_pair(pair),
                           args.head_dim);
  };
  RunningAttention<Rows> state{.last_key = {own.length - 1, own.length - 1}};
#pragma unroll
  for (int step = 0; step < Dim / 16; ++step) {
    state.query[step] = {query_pair(0, 2 * step), query_pair(1, 2 * step), query_pair(0, 2 * step + 1),
                         query_pair(1, 2 * step + 1)};
  }
  for (int round = 0; round * kRoundKeys < own.length; ++round)
    state.advance(packed, round, /*needs_mask=*/(round + 1) * kRoundKeys > own.length, /*window=*/0);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float inverse = 1 / reduce_lanes<4>(state.total[half], Add{});
    const int row = query + 8 * half;
    Number* out = static_cast<Number*>(args.out.data) + (ptrdiff_t{own.first_row} + row) * width +
                  blockIdx.y * args.head_dim;
#pragma unroll
    for (int pair = 0; pair < Dim / 8; ++pair) {
      if (row >= own.rows || Rows::dim_of_pair(pair) >= args.head_dim) continue;
      const float2 sums = Rows::output_pair(state.out, pair, half);
      *reinterpret_cast<uint32_t*>(out + Rows::dim_of_pair(pair)) =
          round_pair<Number>(sums.x * inverse, sums.y * inverse);
    }
  }
}

template <int Dim>
void launch_padded(const Queue& queue, const AttendBidirectionalArgs& args) {
  constexpr int kSharedBytes = PackedRows<Dim>::kSharedBytes;
  static_assert(kSharedBytes <= kLeastSharedBytes);
  const dim3 grid(divide_up(args.most_rows, kBlockQueries), args.heads, args.sequence_count);
  launch<attend_both_ways<Dim>>(queue, {grid, kThreads, kSharedBytes}, args);
}

}  // namespace

void attend_bidirectional(const Queue& queue, const AttendBidirectionalArgs& args) {
  if (args.head_dim <= 32) return launch_padded<32>(queue, args);
  if (args.head_dim <= 64) return launch_padded<64>(queue, args);
  launch_padded<kCudaMostEncoderHeadDim>(queue, args);
}

}  // namespace stoker::cuda
