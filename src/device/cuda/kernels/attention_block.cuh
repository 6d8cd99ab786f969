#pragma once

#include "device/cuda/kernels/attention.h"
#include "device/cuda/kernels/attention_pages.cuh"
#include "device/cuda/kernels/attention_plan.cuh"
#include "device/cuda/kernels/attention_round.cuh"

// What all kernels of paged attention share: a block's tile of queries, and where its results go.
namespace stoker::cuda {

constexpr int kWarpRows = 16;
constexpr int kChunkWarps = 8;
constexpr int kJoinWarps = 4;
constexpr int kJoinDims = 4 * kWarpSize;  // Of one head, for a warp that joins partial results.

// As many as fit three times into shared memory, with their values.
constexpr int chunk_keys(bool is_hopper, int head_dim) {
  return (is_hopper ? 128 : 64) / (head_dim > 128 ? 2 : 1) / slices_of(head_dim);
}

template <int Dim, bool IsHopper, KvType Type, int Keys = chunk_keys(IsHopper, Dim)>
using ChunkPages = std::conditional_t<Type == KvType::kHalf, HalfPages<Dim, Keys, kChunkWarps, IsHopper>,
                                      WidenedPages<Dim, Keys, kChunkWarps, IsHopper, Type>>;

// Calls visit.operator()<Dim, Type>() with the narrowest kernel's width that holds the heads.
template <int Dim = 64, typename Visitor>
void visit_heads(const AttendArgs& args, Visitor visit) {
  if constexpr (Dim < kMaxHeadDim) {
    if (args.shape.head_dim > Dim) return visit_heads<2 * Dim>(args, visit);
  }
  visit_kv_type(args.pages.type, [&]<KvType Type>(std::integral_constant<KvType, Type>) {
    visit.template operator()<Dim, Type>();
  });
}

struct RowPieces {
  int count;
  int first;
};

// Results of pieces, before the softmax's division.
struct Partials {
  RowPieces* of_row;  // [tokens]
  float2* softmax;    // [partials, heads]: peak and total
  float* out;         // [partials, heads, head_dim]
};

// One launch of a kernel.
struct Pass {
  AttentionPlan plan;
  int grid_blocks;   // For each KV head.
  int partial_base;  // The first of the partial results that the plan hands out.
};

template <typename Pages, auto Kernel>
void launch_pass(const Queue& queue, const AttendArgs& args, const Pass& pass, const Partials& partials) {
  constexpr int kHopperSharedBytes = 227 * 1024;
  constexpr int kSharedBytes = kExchangeOffset<Pages> + Pages::Slices::kExchangeBytes;
  static_assert(kSharedBytes <= (Pages::Rows::kAsynchronous ? kHopperSharedBytes : kLeastSharedBytes));
  launch<Kernel>(
      queue, {dim3(args.shape.kv_heads, pass.grid_blocks), Pages::kWarps * kWarpSize, kSharedBytes},
      Pages::table_of(queue, args.pages, args.shape), args, pass.plan, partials, pass.partial_base);
}

// For a block without work. One waits all the same, or the next kernel could overtake the earlier ones.
__device__ inline void leave_idle() {
  if (blockIdx.y == 0) await_earlier_kernels();
}

struct QueryPlace {
  bool present;
  int token;  // Within the sequence's rows.
  int head;
};

// The queries of a block, in a grid of [KV heads, blocks of the plan].
template <typename Pages>
struct QueryTile {
  using Slices = typename Pages::Slices;
  static constexpr int kKeys = Pages::Rows::kKeys;
  static constexpr int kQueries = Slices::kWarpsEach * kWarpRows;

  const AttendArgs& args;
  const SequenceRows& sequence;
  int index;
  int group;

  __device__ int token_of(int query) const {
    return min((index * kQueries + query) / group, sequence.rows - 1);
  }
  __device__ int first_token() const { return token_of(0); }
  __device__ int last_token() const { return token_of(kQueries - 1); }
  __device__ int last_key_of(int token) const { return sequence.length - sequence.rows + token; }
  __device__ int first_key_of(int token) const { return first_visible(last_key_of(token), args.window); }

  // Of one of this lane's two queries.
  __device__ QueryPlace place(int half) const {
    const int local = Slices::warp_in_slice() * kWarpRows + half * 8 + threadIdx.x % kWarpSize / 4;
    const int query = index * kQueries + local;
    return {query < sequence.rows * group, token_of(local),
            static_cast<int>(blockIdx.x) * group + query % group};
  }

  // The rounds in which any query sees a key.
  __device__ int first_round() const { return first_key_of(first_token()) / kKeys; }
  __device__ int end_round() const { return last_key_of(last_token()) / kKeys + 1; }

  // The keys that all queries see.
  struct CommonKeys {
    int first;
    int last;

    __device__ bool hold(int round) const {
      return round * kKeys >= first && (round + 1) * kKeys - 1 <= last;
    }
  };

  __device__ CommonKeys common_keys() const {
    return {uniform(first_key_of(last_token())), uniform(last_key_of(first_token()))};
  }

  __device__ KvRange keys_in(const Table& table, int begin, int end) const {
    return {table,
            args.page_table + uniform(sequence.first_page),
            uniform(sequence.length),
            args.shape.head_dim,
            static_cast<int>(blockIdx.x),
            begin,
            end};
  }
};

template <typename Rows>
__device__ void load_queries(RunningAttention<Rows>& state, const AttendArgs& args, int first_row,
                             int first_dim, const QueryPlace (&places)[2]) {
  const auto pair = [&](const QueryPlace& place, int index) {
    const int dim = first_dim + Rows::dim_of_pair(index);
    const __half* query = static_cast<const __half*>(args.query.data) +
                          size_t{1} * (first_row + place.token) * args.query.columns +
                          place.head * args.shape.head_dim;
    return place.present && dim < args.shape.head_dim ? *reinterpret_cast<const uint32_t*>(query + dim) : 0;
  };
#pragma unroll
  for (int step = 0; step < Rows::kDim / 16; ++step) {
    state.query[step] = {pair(places[0], 2 * step), pair(places[1], 2 * step), pair(places[0], 2 * step + 1),
                         pair(places[1], 2 * step + 1)};
  }
  if constexpr (Rows::kAsynchronous) warpgroup::pin(state.query);
}

// The output of one head in one row, and its gate.
class HeadOutput {
 public:
  __device__ HeadOutput(const AttendArgs& args, int row, int head)
      : args_(args), first_(size_t{1} * row * args.out.columns + head * args.shape.head_dim) {}

  __device__ __nv_bfloat162 gates(int dim) const {
    const bool has_gate = args_.gate.data != nullptr && dim < args_.shape.head_dim;
    return has_gate ? *pair_in(args_.gate, dim) : __float2bfloat162_rn(1);
  }

  __device__ void store(int dim, float2 sums, float scale, __nv_bfloat162 gates) const {
    if (dim >= args_.shape.head_dim) return;
    *pair_in(args_.out, dim) =
        __floats2bfloat162_rn(sums.x * scale * __low2float(gates), sums.y * scale * __high2float(gates));
  }

 private:
  __device__ __nv_bfloat162* pair_in(const Activations& rows, int dim) const {
    return reinterpret_cast<__nv_bfloat162*>(static_cast<__nv_bfloat16*>(rows.data) + first_ + dim);
  }

  const AttendArgs& args_;
  size_t first_;
};

// Batch-invariant attention for all sequences, in attention_segments.cu.
void attend_by_segments(const Queue& queue, const AttendArgs& args, const Pass& pass,
                        const Partials& partials);

}  // namespace stoker::cuda
