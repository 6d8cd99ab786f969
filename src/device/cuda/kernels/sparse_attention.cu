#include <algorithm>

#include "device/cuda/kernels/kv_layout.cuh"
#include "device/cuda/kernels/reduce.cuh"
#include "device/cuda/kernels/run.cuh"
#include "device/cuda/kernels/sparse.h"

// Attention over each row's own tokens. The heads that share keys and values are the rows of a tensor-core
// product. Each warp gathers 16 tokens at a time into shared memory of its own, so warps meet only at the
// end.
namespace stoker::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kHeads = kSparseHeadsPerBlock;
constexpr int kStepTokens = 16;
constexpr int kMostPiecesOfRow = 16;
constexpr float kNoScore = -1e30F;  // Finite, so that differences are numbers.

// One head's attention over some of its tokens.
struct Partial {
  float sums[kMaxSparseDim];
  float largest;
  float weight;  // The sum of all weights, relative to the largest score.
  float padding[2];
};

struct GatherArgs {
  AttendSparseArgs sparse;
  Partial* partials;  // [rows, heads, pieces], where a row has several pieces.
};

__device__ void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

__device__ void await_all_but_last_copy_group() {
  asm volatile("cp.async.wait_group 1;" ::: "memory");
  __syncwarp();
}

// Starts to copy the keys of a step's tokens, or from `first_row` kPageTokens on, their values. Lane i knows
// the slot of token i: its page times kPageTokens plus its place there, or -1.
template <int Dim, KvType Type>
__device__ void gather_rows(const AttendArgs& args, int kv_head, int first_row, int own_slot,
                            Tile<kStepTokens> tile) {
  constexpr int kChunks = Dim / kChunkNumbers;
  const int lane = threadIdx.x % kWarpSize;
  const int head_dim = args.shape.head_dim;
  const int dim = min(lane % kChunks * kChunkNumbers, head_dim - kChunkNumbers);
  __syncwarp();
#pragma unroll(Type == KvType::kHalf ? 16 : 4)
  for (int first = 0; first < kStepTokens; first += kWarpSize / kChunks) {
    const int token = first + lane / kChunks;
    const int slot = __shfl_sync(kAllLanes, own_slot, token);
    const bool is_present = slot >= 0 && lane % kChunks * kChunkNumbers < head_dim;
    const uint32_t safe_slot = max(slot, 0);
    const std::byte* page = args.pages.data + safe_slot / kPageTokens * args.pages.page_stride;
    const int row = first_row + safe_slot % kPageTokens;
    const uint32_t to = tile.chunk(token, lane % kChunks);
    if constexpr (Type != KvType::kHalf) {
      const CodedHead<Type> layout{head_dim};
      const std::byte* head = page + kv_head * layout.bytes();
      const uint4 chunk = widen_chunk(
          *reinterpret_cast<const typename CodedHead<Type>::Chunk*>(head + layout.code_offset(row, dim)),
          __half2half2(*reinterpret_cast<const __half*>(head + layout.scale_offset(row, dim))));
      *reinterpret_cast<uint4*>(shared_memory + (to - shared_address(shared_memory))) =
          is_present ? chunk : uint4{};
    } else {
      start_chunk_copy(
          to, reinterpret_cast<const __half*>(page) + (first_row_of_head(kv_head) + row) * head_dim + dim,
          is_present);
    }
  }
  end_copy_group();
}

// A warp's running softmax. Each lane has two heads: lane / 4, and 8 more.
template <int Dim>
struct WarpAttention {
  static constexpr int kSteps = Dim / 16;

  const int lane = threadIdx.x % kWarpSize;
  Fragment queries[kSteps];
  SumFragment sums[2 * kSteps] = {};
  float largest[2] = {kNoScore, kNoScore};
  float weights[2] = {};

  __device__ void load_queries(const __half* first, int heads, int head_dim) {
    const auto pair = [&](int step, int head_offset, int dim_offset) {
      const int head = lane / 4 + head_offset;
      const int dim = 16 * step + lane % 4 * 2 + dim_offset;
      return head < heads && dim < head_dim
                 ? *reinterpret_cast<const uint32_t*>(first + head * head_dim + dim)
                 : 0;
    };
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      queries[step] = {pair(step, 0, 0), pair(step, 8, 0), pair(step, 0, 8), pair(step, 8, 8)};
  }

  __device__ void score(Tile<kStepTokens> keys, SumFragment (&scores)[2]) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 right = load_matrices(keys.chunk(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
      multiply_add<__half>(scores[0], queries[step], right.x, right.y);
      multiply_add<__half>(scores[1], queries[step], right.z, right.w);
    }
  }

  // Only the first `tokens` count.
  __device__ Fragment weigh(const SumFragment (&scores)[2], int tokens) {
    uint32_t pairs[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        own[i] = i / 2 * 8 + lane % 4 * 2 + i % 2 < tokens ? scores[i / 2][2 * half + i % 2] : -INFINITY;
      const float best =
          reduce_lanes<4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(fmaxf(own[2], own[3]), largest[half])), Max{});
      const float shrink = exp2f(largest[half] - best);
      largest[half] = best;
#pragma unroll
      for (float& number : own) number = exp2f(number - best);
      weights[half] = weights[half] * shrink + own[0] + own[1] + own[2] + own[3];
      pairs[half][0] = bits_of(__floats2half2_rn(own[0], own[1]));
      pairs[half][1] = bits_of(__floats2half2_rn(own[2], own[3]));
      if (__all_sync(kAllLanes, shrink == 1)) continue;
#pragma unroll
      for (SumFragment& sum : sums) {
        sum[2 * half] *= shrink;
        sum[2 * half + 1] *= shrink;
      }
    }
    return {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]};
  }

  __device__ void add_values(Tile<kStepTokens> values, Fragment left) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 right = load_matrices_transposed(values.chunk(lane % 16, 2 * step + lane / 16));
      multiply_add<__half>(sums[2 * step], left, right.x, right.y);
      multiply_add<__half>(sums[2 * step + 1], left, right.z, right.w);
    }
  }

  // Runs of 8 dimensions are permuted by the head's number, against bank conflicts.
  static __device__ int place_of(int head, int dim) { return head * Dim + (dim ^ head % 8 * kRun); }

  __device__ void publish(float* out, float2* softmax) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = lane / 4 + 8 * half;
      softmax[head] = {largest[half], reduce_lanes<4>(weights[half], Add{})};
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i)
        *reinterpret_cast<float2*>(out + place_of(head, 8 * i + lane % 4 * 2)) = {sums[i][2 * half],
                                                                                  sums[i][2 * half + 1]};
    }
  }
};

// Joins partial results of one run of one head's dimensions.
struct JoinedRun {
  Run sums{};
  float largest = kNoScore;
  float weight = 0;

  __device__ void add(const Run& more, float its_largest, float its_weight) {
    const float best = fmaxf(largest, its_largest);
    const float old_share = exp2f(largest - best);
    const float new_share = exp2f(its_largest - best);
    sums = Run::of([&](int i) { return sums.at[i] * old_share + more.at[i] * new_share; });
    weight = weight * old_share + its_weight * new_share;
    largest = best;
  }

  __device__ void finish(const AttendArgs& args, int row, int column) const {
    Run result = Run::of([&](int i) { return weight == 0 ? 0 : sums.at[i] / weight; });
    if (args.gate.data != nullptr) result = result * load(place_in<__nv_bfloat16>(args.gate, row, column));
    store(place_in<__nv_bfloat16>(args.out, row, column), result);
  }
};

// The grid is [rows, sets of heads, pieces]. So blocks that run together read the same head of keys and
// values.
template <int Dim, KvType Type>
__global__ __launch_bounds__(kThreads, 2) void attend_selected(const __grid_constant__ GatherArgs args) {
  constexpr int kTileBytes = kStepTokens * Dim * sizeof(__half);
  __shared__ float2 softmax[kWarps][kHeads];
  admit_next_kernel();
  const AttendArgs& dense = args.sparse.dense;
  const int row = blockIdx.x;
  const int warp = uniform_warp_index();
  const int head_dim = dense.shape.head_dim;
  const int group_size = dense.shape.heads / dense.shape.kv_heads;
  const int sets = divide_up(group_size, kHeads);
  const int kv_head = blockIdx.y / sets;
  const int first_head = kv_head * group_size + blockIdx.y % sets * kHeads;
  const int heads = min(kHeads, (kv_head + 1) * group_size - first_head);
  const SequenceRows sequence = args.sparse.sequences().of_row(row);
  const SelectedTokens tokens = args.sparse.tokens_of(row, length_at(sequence, row));
  const Tile<kStepTokens> keys{shared_address(shared_memory) + 2 * warp * kTileBytes};
  const Tile<kStepTokens> values{keys.address + kTileBytes};
  await_earlier_kernels();

  // A token's position is loaded two steps ahead, and its page one step, so that no step waits for them.
  const auto position_in = [&](int first) {
    const int index = first + threadIdx.x % kStepTokens;
    return index < tokens.count ? tokens.position(index) : -1;
  };
  const auto slot_of = [&](int position) {
    return position < 0 ? -1
                        : dense.page_table[sequence.first_page + position / kPageTokens] * kPageTokens +
                              position % kPageTokens;
  };
  const int stride = gridDim.z * kWarps * kStepTokens;
  int first = (blockIdx.z * kWarps + warp) * kStepTokens;
  int position = position_in(first + stride);
  int slot = slot_of(position_in(first));
  gather_rows<Dim, Type>(dense, kv_head, 0, slot, keys);
  gather_rows<Dim, Type>(dense, kv_head, kPageTokens, slot, values);
  WarpAttention<Dim> attention;
  attention.load_queries(place_in<__half>(dense.query, row, first_head * head_dim), heads, head_dim);
  for (; first < tokens.count; first += stride) {
    slot = slot_of(position);
    position = position_in(first + 2 * stride);
    SumFragment scores[2] = {};
    await_all_but_last_copy_group();
    attention.score(keys, scores);
    gather_rows<Dim, Type>(dense, kv_head, 0, slot, keys);
    const Fragment weights = attention.weigh(scores, tokens.count - first);
    await_all_but_last_copy_group();
    attention.add_values(values, weights);
    gather_rows<Dim, Type>(dense, kv_head, kPageTokens, slot, values);
  }
  finish_chunk_copies();
  __syncwarp();
  auto* published = reinterpret_cast<float*>(shared_memory);  // A warp's sums are as large as its two tiles.
  attention.publish(published + warp * kHeads * Dim, softmax[warp]);
  __syncthreads();

  for (int column = threadIdx.x * kRun; column < heads * head_dim; column += kThreads * kRun) {
    const int head = column / head_dim;
    const int dim = column % head_dim;
    JoinedRun joined;
#pragma unroll
    for (int i = 0; i < kWarps; ++i)
      joined.add(load(published + i * kHeads * Dim + attention.place_of(head, dim)), softmax[i][head].x,
                 softmax[i][head].y);
    if (gridDim.z == 1) {
      joined.finish(dense, row, first_head * head_dim + column);
      continue;
    }
    Partial& partial = args.partials[(row * dense.shape.heads + first_head + head) * gridDim.z + blockIdx.z];
    store(partial.sums + dim, joined.sums);
    partial.largest = joined.largest;
    partial.weight = joined.weight;
  }
}

// The grid is [rows, heads], with one warp in each block.
__global__ __launch_bounds__(kWarpSize) void join_pieces(const __grid_constant__ GatherArgs args,
                                                         int pieces) {
  admit_next_kernel();
  await_earlier_kernels();
  const AttendArgs& dense = args.sparse.dense;
  const int dim = threadIdx.x * kRun;
  if (dim >= dense.shape.head_dim) return;
  const Partial* partials = args.partials + (blockIdx.x * gridDim.y + blockIdx.y) * pieces;
  JoinedRun joined;
#pragma unroll
  for (int i = 0; i < kMostPiecesOfRow; ++i) {
    const Partial& partial = partials[min(i, pieces - 1)];
    JoinedRun with_it = joined;
    with_it.add(load(partial.sums + dim), partial.largest, partial.weight);
    if (i < pieces) joined = with_it;
  }
  joined.finish(dense, blockIdx.x, blockIdx.y * dense.shape.head_dim + dim);
}

template <int Dim>
void launch_gather(const Queue& queue, const GatherArgs& args, dim3 grid) {
  const LaunchShape shape{grid, kThreads, kWarps * kHeads * Dim * int{sizeof(float)}};
  visit_kv_type(args.sparse.dense.pages.type, [&]<KvType Type>(std::integral_constant<KvType, Type>) {
    launch<attend_selected<Dim, Type>>(queue, shape, args);
  });
}

}  // namespace

void attend_sparse(const Queue& queue, const AttendSparseArgs& args, std::byte* workspace) {
  const HeadShape& shape = args.dense.shape;
  const int rows = args.dense.out.rows;
  const int sets = shape.kv_heads * divide_up(shape.heads / shape.kv_heads, kHeads);
  const int room = std::min(2 * queue.multiprocessors, kMostSparsePieces) / (rows * sets);
  const int useful = divide_up(args.index.dense_length(), kWarps * kStepTokens);
  const int pieces = queue.is_batch_invariant ? 1 : std::clamp(std::min(room, useful), 1, kMostPiecesOfRow);
  const GatherArgs gather{args, reinterpret_cast<Partial*>(workspace)};
  const auto start = shape.head_dim <= 64    ? launch_gather<64>
                     : shape.head_dim <= 128 ? launch_gather<128>
                                             : launch_gather<256>;
  start(queue, gather, dim3(rows, sets, pieces));
  if (pieces > 1) launch<join_pieces>(queue, {dim3(rows, shape.heads), kWarpSize}, gather, pieces);
}

}  // namespace stoker::cuda
