#include "device/cuda/kernels/attention_block.cuh"

// Attention in which a query's result depends on nothing but its own keys and values. Prompts and replies go
// through one kernel. Each segment of the keys gets a softmax of its own, and these are merged in order: as
// they come, where one block has them all, and else by the kernel that joins. Keys that a query does not see
// add exact zeros, so it does not matter which other queries share its block.
namespace stoker::cuda {
namespace {

// Two softmaxes as one. Its arithmetic is spelled out, so that both kernels round alike.
class Merge {
 public:
  // Each is a peak and a total. The earlier peak stays while the sums are far from overflowing, and the later
  // sums are then simply added to the earlier ones.
  __device__ Merge(float2 earlier, float2 later) {
    constexpr float kHeadroom = 64;  // In doublings.
    const float peak = later.x > earlier.x + kHeadroom ? later.x : earlier.x;
    earlier_weight_ = fast_exp2(earlier.x - peak);
    later_weight_ = fast_exp2(later.x - peak);
    softmax = {peak, (*this)(earlier.y, later.y)};
  }

  __device__ bool keeps_earlier() const { return earlier_weight_ == 1; }
  __device__ float of_earlier(float sum) const { return __fmul_rn(sum, earlier_weight_); }
  __device__ float of_later(float sum) const { return __fmul_rn(sum, later_weight_); }

  // Subnormal numbers count as zeros, as they do for an addition in memory.
  __device__ float operator()(float earlier, float later) const {
    float sum;
    asm("add.rn.ftz.f32 %0, %1, %2;" : "=f"(sum) : "f"(of_earlier(earlier)), "f"(of_later(later)));
    return sum;
  }

  float2 softmax;

 private:
  float earlier_weight_;
  float later_weight_;
};

// Unlike a load, this does not make the warp wait for L2.
__device__ void add_in_memory(float2* place, float2 addend) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(place, addend);
#else
  atomicAdd(&place->x, addend.x);
  atomicAdd(&place->y, addend.y);
#endif
}

// Merges the segment that one of a lane's two queries has just finished into its partial result.
template <typename Rows>
__device__ void store_segment(const RunningAttention<Rows>& state, int half, const Merge& merge,
                              bool is_first, float* out, int dims) {
  constexpr int kPairs = Rows::kDim / 8;
  const auto place_of = [&](int pair) { return reinterpret_cast<float2*>(out + Rows::dim_of_pair(pair)); };
  const auto is_present = [&](int pair) { return Rows::dim_of_pair(pair) < dims; };
  if (is_first) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (is_present(i)) *place_of(i) = Rows::output_pair(state.out, i, half);
    }
    return;
  }
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (int first = 0; first < kPairs && !merge.keeps_earlier(); first += kInFlight) {
    float2 earlier[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      earlier[i] = is_present(first + i) ? __ldcg(place_of(first + i)) : float2{};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (is_present(first + i))
        *place_of(first + i) = {merge.of_earlier(earlier[i].x), merge.of_earlier(earlier[i].y)};
    }
  }
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float2 later = Rows::output_pair(state.out, i, half);
    if (is_present(i)) add_in_memory(place_of(i), {merge.of_later(later.x), merge.of_later(later.y)});
  }
}

// The grid is [KV heads, blocks of the plan].
template <typename Pages>
__global__ __launch_bounds__(Pages::kWarps* kWarpSize) void attend_segments(
    const __grid_constant__ Table table, const __grid_constant__ AttendArgs args, AttentionPlan plan,
    Partials partials, int partial_base) {
  using Rows = typename Pages::Rows;
  constexpr int kKeys = Rows::kKeys;
  admit_next_kernel();
  const AttentionWork work = find_work</*SingleRows=*/false>(plan, blockIdx.y);
  const SequenceRows& sequence = work.sequence;
  if (sequence.rows == 0) return leave_idle();
  const QueryTile<Pages> tile{args, sequence, work.query_tile, plan.group};
  const QueryPlace places[] = {tile.place(0), tile.place(1)};
  const auto round_of_cut = [&](int piece) {
    const int first = first_round_of(segment_of(tile.first_round()));
    const int rounds = first_round_of(segment_of(tile.end_round() - 1) + 1) - first;
    const int cut = first_round_of(segment_of(first + rounds * piece / work.pieces));
    return uniform(max(tile.first_round(), min(cut, tile.end_round())));
  };
  const int begin = round_of_cut(work.piece);
  const int end = round_of_cut(work.piece + 1);
  const auto common_keys = tile.common_keys();
  Pages pages(tile.keys_in(table, begin, end));

  // A row has one partial result, or one for each segment if its sequence is cut.
  const bool is_cut = work.pieces > 1;
  const IndexRange segments = segments_of(sequence, args.window, kKeys);
  const auto partial_of_segment_zero = [&](int token) {
    return is_cut ? partial_base + work.first_partial + token * segments.count - segments.first
                  : sequence.first_row + token;
  };
  const int partials_at[] = {partial_of_segment_zero(places[0].token),
                             partial_of_segment_zero(places[1].token)};

  await_earlier_kernels();
  pages.start();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto [present, token, head] = places[half];
    if (!present || head != 0 || work.piece != 0) continue;
    const int first = is_cut ? segment_of(tile.first_key_of(token) / kKeys) : 0;
    const int last = is_cut ? segment_of(tile.last_key_of(token) / kKeys) : 0;
    partials.of_row[sequence.first_row + token] = {last + 1 - first, partials_at[half] + first};
  }
  RunningAttention<Rows> state{
      .last_key = {tile.last_key_of(places[0].token), tile.last_key_of(places[1].token)}};
  const int first_dim = Pages::Slices::first_dim();
  load_queries(state, args, sequence.first_row, first_dim, places);
  float2 softmax[2];
#pragma unroll 1
  for (int round = begin; round < end; state.restart()) {
    const bool is_first = is_cut || round == begin;
    const int segment = segment_of(round);
    const int segment_end = min(end, first_round_of(segment + 1));
#pragma unroll 1
    for (; round < segment_end; ++round) state.advance(pages, round, !common_keys.hold(round), args.window);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Merge merge(is_first ? float2{kNoPeak, 0} : softmax[half],
                        {state.peak[half], reduce_lanes<4>(state.total[half], Add{})});
      softmax[half] = merge.softmax;
      if (!places[half].present) continue;
      const size_t slot =
          size_t{1} * (partials_at[half] + (is_cut ? segment : 0)) * args.shape.heads + places[half].head;
      if (threadIdx.x % 4 == 0) partials.softmax[slot] = merge.softmax;
      store_segment(state, half, merge, is_first, partials.out + slot * args.shape.head_dim + first_dim,
                    args.shape.head_dim - first_dim);
    }
  }
}

// The grid is [rows, slices / kJoinWarps]. A slice is kJoinDims dimensions of one head.
template <int InFlight>
__global__ __launch_bounds__(kJoinWarps* kWarpSize) void join_segments(
    const __grid_constant__ AttendArgs args, Partials partials) {
  admit_next_kernel();
  const auto [heads, kv_heads, head_dim] = args.shape;
  const int row = blockIdx.x;
  const int slice = blockIdx.y * kJoinWarps + threadIdx.x / kWarpSize;
  const int head = slice % heads;
  const int dim = slice / heads * kJoinDims + threadIdx.x % kWarpSize * 4;
  const bool is_padding = row < args.decode_rows && args.sequences[row].rows == 0;
  const float sink = args.sinks != nullptr ? __fmul_rn(args.sinks[head], kLog2E) : 0;
  await_earlier_kernels();
  if (is_padding || dim >= head_dim) return;

  const RowPieces pieces = partials.of_row[row];
  const HeadOutput out(args, row, head);
  const __nv_bfloat162 gates[] = {out.gates(dim), out.gates(dim + 2)};
  float2 softmax{kNoPeak, 0};
  float4 sum{};
  const auto add = [&](float2 its_softmax, float4 its_sum) {
    const Merge merge(softmax, its_softmax);
    softmax = merge.softmax;
    sum = {merge(sum.x, its_sum.x), merge(sum.y, its_sum.y), merge(sum.z, its_sum.z),
           merge(sum.w, its_sum.w)};
  };
  for (int first = 0; first < pieces.count; first += InFlight) {
    float2 softmaxes[InFlight];
    float4 sums[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      const size_t slot = size_t{1} * (pieces.first + min(first + i, pieces.count - 1)) * heads + head;
      softmaxes[i] = partials.softmax[slot];
      sums[i] = *reinterpret_cast<const float4*>(partials.out + slot * head_dim + dim);
    }
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      if (first + i < pieces.count) add(softmaxes[i], sums[i]);
    }
  }
  if (args.sinks != nullptr) add({sink, 1}, {});
  out.store(dim, {sum.x, sum.y}, 1 / softmax.y, gates[0]);
  out.store(dim + 2, {sum.z, sum.w}, 1 / softmax.y, gates[1]);
}

}  // namespace

void attend_by_segments(const Queue& queue, const AttendArgs& args, const Pass& pass,
                        const Partials& partials) {
  const auto run = [&]<typename Pages>() {
    launch_pass<Pages, attend_segments<Pages>>(queue, args, pass, partials);
  };
  visit_heads(args, [&]<int Dim, KvType Type>() {
    queue.is_hopper ? run.template operator()<ChunkPages<Dim, true, Type>>()
                    : run.template operator()<ChunkPages<Dim, false, Type>>();
  });
  // Few rows may have many segments each to join. Many rows have mostly one.
  constexpr int kFewRows = 32;
  const int slices = args.shape.heads * divide_up(args.shape.head_dim, kJoinDims);
  const LaunchShape shape{dim3(args.query.rows, divide_up(slices, kJoinWarps)), kJoinWarps * kWarpSize};
  args.query.rows <= kFewRows ? launch<join_segments<12>>(queue, shape, args, partials)
                              : launch<join_segments<2>>(queue, shape, args, partials);
}

}  // namespace stoker::cuda
