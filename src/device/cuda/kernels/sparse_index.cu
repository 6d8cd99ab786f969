#include <algorithm>

#include "base/index_range.h"
#include "device/cuda/kernels/ranking.cuh"
#include "device/cuda/kernels/run.cuh"
#include "device/cuda/kernels/sparse.h"

// The indexer: its queries and keys, their scores, and the choice of the best groups.
namespace stoker::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

__device__ __half to_finite_half(float x) { return __float2half(fminf(fmaxf(x, -65504), 65504)); }

// By one warp, which has left the head in shared memory.
__device__ void normalize_and_rotate(const IndexTokensArgs& args, float* head, const float* norm,
                                     const TokenPlace& place, void* out) {
  const int lane = threadIdx.x % kWarpSize;
  const int dim = args.shape.head_dim;
  const int pairs = args.rotated_pairs;
  float squares = 0;
  for (int i = lane; i < dim; i += kWarpSize) {
    squares += head[i] * head[i];
    head[i] *= norm[i];
  }
  const float scale = rsqrtf(reduce_lanes(squares, Add{}) / dim + args.epsilon);
  __syncwarp();
  for (int i = lane; i < pairs; i += kWarpSize) {
    const float2 turn = cosine_and_sine(args.angle(place, i));
    const float x = head[i] * args.magnitude;
    const float y = head[i + pairs] * args.magnitude;
    head[i] = x * turn.x - y * turn.y;
    head[i + pairs] = x * turn.y + y * turn.x;
  }
  __syncwarp();
  for (int i = lane; i < dim; i += kWarpSize) static_cast<__half*>(out)[i] = to_finite_half(head[i] * scale);
}

// The grid is [rows, the heads of the queries and then the key]. Each thread fetches one dimension.
__global__ __launch_bounds__(kMaxSparseDim) void index_heads(const __grid_constant__ IndexTokensArgs args) {
  __shared__ float head[kMaxSparseDim];
  admit_next_kernel();
  const IndexShape& shape = args.shape;
  const int row = blockIdx.x;
  const int dim = min(static_cast<int>(threadIdx.x), shape.head_dim - 1);
  const int column = args.first_column + blockIdx.y * shape.head_dim + dim;
  const bool is_key = blockIdx.y == shape.heads;
  const float* norm = is_key ? args.key_norm : args.query_norm;
  const TokenPlace place = args.places[row];
  const int first_row = is_key ? args.sequences.of_row(row).first_row : 0;
  prefetch(norm + dim);
  await_earlier_kernels();
  if (is_key && place.page < 0) return;

  float number = sum_at(args.projected, row, column);
  if (is_key) {
    const auto kept = [&](int age) {
      return reinterpret_cast<__half*>(args.pages.raw_key(shape, place.page, place.position - age)) + dim;
    };
    if ((place.position + 1) % shape.group_tokens != 0) {
      if (threadIdx.x == 0) args.keep_offsets(place);
      *kept(0) = to_finite_half(number);
      return;
    }
    number = __half2float(to_finite_half(number));
    for (int age = 1; age < shape.group_tokens; ++age)
      number += __half2float(
          row - age < first_row ? *kept(age) : to_finite_half(sum_at(args.projected, row - age, column)));
    number /= shape.group_tokens;
  }
  head[threadIdx.x] = number;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  normalize_and_rotate(args, head, norm, is_key ? args.start_of_group(row, first_row) : place,
                       is_key ? args.pages.group_key(shape, place.page, place.position)
                              : place_in<uint16_t>(args.query, row, blockIdx.y * shape.head_dim));
}

// Some rows of a step, with room for their scores.
struct ScoredRows {
  SelectGroupsArgs select;
  int first_row;
  View<float> scores;
};

// A warp keeps the keys of a few groups in registers, as left operands. The eight columns of a product are
// four heads of each of two tokens. Both operands take the dimensions in the order in which they are loaded.
template <int Dim>
struct GroupScorer {
  static constexpr int kTiles = Dim > 128 ? 1 : 2;
  static constexpr int kGroups = 16 * kTiles;
  static constexpr int kLoads = Dim / 32;                     // Of a lane, for one key.
  static constexpr int kRowChunks = Dim / kChunkNumbers + 4;  // Padded against bank conflicts.

  static constexpr int pair_chunks(int heads) { return divide_up(heads, 4) * 8 * kRowChunks; }

  const ScoredRows& args;
  const IndexShape& shape = args.select.shape;
  const int lane = threadIdx.x % kWarpSize;
  uint4* const queries = reinterpret_cast<uint4*>(shared_memory);
  uint4 keys[kTiles][2][kLoads];

  // By the whole block.
  __device__ void load_queries(IndexRange rows) {
    constexpr int kChunks = Dim / kChunkNumbers;
    const int quads = divide_up(shape.heads, 4);
    __syncthreads();
    for (int i = threadIdx.x; i < divide_up(rows.count, 2) * quads * 8 * kChunks; i += kThreads) {
      const int line = i / kChunks;
      const int dim = i % kChunks * kChunkNumbers;
      const int token = line / 8 / quads * 2 + line % 8 / 4;
      const int head = line / 8 % quads * 4 + line % 4;
      const bool is_present = token < rows.count && head < shape.heads && dim < shape.head_dim;
      start_chunk_copy(shared_address(queries + line * kRowChunks + i % kChunks),
                       place_in<__half>(args.select.query, rows.first + (is_present ? token : 0),
                                        is_present ? head * shape.head_dim + dim : 0),
                       is_present);
    }
    finish_chunk_copies();
    __syncthreads();
  }

  __device__ void load_keys(const PageId* pages, int first_group, int groups) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int position = min(first_group + 8 * i + lane / 4, groups - 1) * shape.group_tokens;
      const uint16_t* key = args.select.pages.group_key(shape, pages[position / kPageTokens], position);
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        const int dim = 32 * j + lane % 4 * kChunkNumbers;
        keys[i / 2][i % 2][j] = dim < shape.head_dim ? *reinterpret_cast<const uint4*>(key + dim) : uint4{};
      }
    }
  }

  // This lane's score in each tile: that of token lane % 4 / 2, for group lane / 4 + lane % 2 * 8.
  __device__ void score_pair(int pair, float (&scores)[kTiles]) const {
    float halves[kTiles][2] = {};
    const uint4* query = queries + pair * pair_chunks(shape.heads) + lane / 4 * kRowChunks + lane % 4;
    for (int head = 0; head < shape.heads; head += 4, query += 8 * kRowChunks) {
      SumFragment sums[kTiles] = {};
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        const uint4 right = query[4 * j];
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const uint4 upper = keys[tile][0][j];
          const uint4 lower = keys[tile][1][j];
          multiply_add<__half>(sums[tile], {upper.x, lower.x, upper.y, lower.y}, right.x, right.y);
          multiply_add<__half>(sums[tile], {upper.z, lower.z, upper.w, lower.w}, right.z, right.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) halves[i / 4][i % 4 / 2] += fmaxf(sums[i / 4][i % 4], 0);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const bool is_odd = lane % 2 == 1;
      scores[tile] = (is_odd ? halves[tile][1] : halves[tile][0]) +
                     __shfl_xor_sync(kAllLanes, is_odd ? halves[tile][0] : halves[tile][1], 1);
    }
  }

  // The rows are of one sequence, and all get as many scores as the last needs.
  __device__ void score(const SequenceRows& sequence, IndexRange rows) {
    const int groups = length_at(sequence, rows.end() - 1) / shape.group_tokens;
    if (groups <= max(shape.budget_groups, static_cast<int>(blockIdx.y) * kWarps * kGroups)) return;
    load_queries(rows);
    for (int first = (blockIdx.y * kWarps + uniform_warp_index()) * kGroups; first < groups;
         first += gridDim.y * kWarps * kGroups) {
      load_keys(args.select.page_table + sequence.first_page, first, groups);
      for (int pair = 0; 2 * pair < rows.count; ++pair) {
        float scores[kTiles];
        score_pair(pair, scores);
        const int token = 2 * pair + lane % 4 / 2;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const int group = first + 16 * tile + lane / 4 + lane % 2 * 8;
          if (token < rows.count && group < groups)
            args.scores.row(rows.first + token - args.first_row)[group] = scores[tile];
        }
      }
    }
  }
};

// The grid is [runs of rows, shares of the groups].
template <int Dim>
__global__ __launch_bounds__(kThreads, 2) void score_groups(const __grid_constant__ ScoredRows args,
                                                            int rows_per_block) {
  admit_next_kernel();
  await_earlier_kernels();
  GroupScorer<Dim> scorer{args};
  const int first = args.first_row + blockIdx.x * rows_per_block;
  const int end = min(first + rows_per_block, args.first_row + args.scores.rows);
  for (int row = first; row < end;) {
    const SequenceRows sequence = args.select.sequences.of_row(row);
    const int rows = min(end, sequence.first_row + sequence.rows) - row;
    if (rows > 0) scorer.score(sequence, {row, rows});
    row += max(rows, 1);
  }
}

// No score is negative, so their bits are in the same order as they are.
struct RowScores {
  const uint4* quads;
  int count;

  // Calls visit(bits, group) for the scores among four that exist.
  template <typename Visit>
  __device__ void visit_quad(int index, uint4 quad, Visit visit) const {
    const uint32_t bits[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (4 * index + i < count) visit(bits[i], 4 * index + i);
    }
  }

  // Likewise for every `step`th quad of a range, with several loads under way.
  template <typename Visit>
  __device__ void visit_quads(int first, int end, int step, Visit visit) const {
    constexpr int kInFlight = 4;
    for (int index = first; index < end; index += kInFlight * step) {
      uint4 loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = quads[min(index + i * step, end - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (index + i * step < end) visit_quad(index + i * step, loaded[i], visit);
      }
    }
  }
};

// All higher scores are selected, and the first `ties` that equal it.
struct Cutoff {
  uint32_t bits;
  int ties;
};

// A radix selection: three histograms fix the cutoff's bits from the top down.
__device__ Cutoff find_cutoff(const RowScores& scores, int budget) {
  constexpr int kDigitBits = 11;
  constexpr int kBins = 1 << kDigitBits;
  __shared__ int histogram[kBins];
  __shared__ Cutoff found;
  Cutoff cutoff{0, budget};
  const int own_bins = kBins / blockDim.x;
  const int top_bin = kBins - 1 - threadIdx.x * own_bins;
  for (int known_from = 31; known_from > 0;) {
    const int shift = max(known_from - kDigitBits, 0);
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) histogram[bin] = 0;
    __syncthreads();
    scores.visit_quads(threadIdx.x, divide_up(scores.count, 4), blockDim.x,
                       [&](uint32_t bits, int /*group*/) {
                         if ((bits ^ cutoff.bits) >> known_from == 0)
                           atomicAdd(histogram + ((bits ^ cutoff.bits) >> shift), 1);
                       });
    __syncthreads();
    int own = 0;
    for (int i = 0; i < own_bins; ++i) own += histogram[top_bin - i];
    int higher = scan_block(own).x;
    for (int i = 0; i < own_bins; ++i) {
      const int count = histogram[top_bin - i];
      if (higher < cutoff.ties && higher + count >= cutoff.ties)
        found = {cutoff.bits | static_cast<uint32_t>(top_bin - i) << shift, cutoff.ties - higher};
      higher += count;
    }
    __syncthreads();
    cutoff = found;
    known_from = shift;
  }
  return cutoff;
}

// Each warp takes a range of the groups. It first counts, to learn where its own begin in the list.
__device__ void list_groups(const RowScores& scores, Cutoff cutoff, int32_t* selected) {
  const int lane = threadIdx.x % kWarpSize;
  const int quads = divide_up(scores.count, 4);
  const int share = divide_up(quads, static_cast<int>(blockDim.x) / kWarpSize);
  const int first = uniform_warp_index() * share;
  const int end = min(first + share, quads);
  int higher = 0;
  int equal = 0;
  scores.visit_quads(first + lane, end, kWarpSize, [&](uint32_t bits, int /*group*/) {
    higher += bits > cutoff.bits ? 1 : 0;
    equal += bits == cutoff.bits ? 1 : 0;
  });
  higher = uniform(scan_block(higher).x);
  equal = uniform(scan_block(equal).x);

  uint4 next = scores.quads[min(first + lane, quads - 1)];
  for (int index = first + lane; index - lane < end; index += kWarpSize) {
    const uint4 quad = next;
    next = scores.quads[min(index + kWarpSize, quads - 1)];
    // Both counts in one number: that of higher scores is in its upper half.
    const auto weight = [&](uint32_t bits) {
      return bits > cutoff.bits ? 1 << 16 : bits == cutoff.bits ? 1 : 0;
    };
    int own = 0;
    if (index < end)
      scores.visit_quad(index, quad, [&](uint32_t bits, int /*group*/) { own += weight(bits); });
    const int through_lane = scan_lanes(own);
    int before = through_lane - own;
    if (own > 0) {
      scores.visit_quad(index, quad, [&](uint32_t bits, int group) {
        const int ties = equal + (before & 0xffff);
        if (bits > cutoff.bits || (bits == cutoff.bits && ties < cutoff.ties))
          selected[higher + (before >> 16) + min(ties, cutoff.ties)] = group;
        before += weight(bits);
      });
    }
    const int all = __shfl_sync(kAllLanes, through_lane, kWarpSize - 1);
    higher += all >> 16;
    equal += all & 0xffff;
  }
}

constexpr int kMostChoosingThreads = 1024;

// One block for each row, of a power of two of threads.
__global__ __launch_bounds__(kMostChoosingThreads) void choose_groups(
    const __grid_constant__ ScoredRows args) {
  admit_next_kernel();
  const IndexShape& shape = args.select.shape;
  const int row = args.first_row + blockIdx.x;
  const int groups = length_at(args.select.sequences.of_row(row), row) / shape.group_tokens;
  int32_t* selected = args.select.selected.row(row);
  await_earlier_kernels();
  if (groups <= shape.budget_groups) {
    for (int group = threadIdx.x; group < groups; group += blockDim.x) selected[group] = group;
    return;
  }
  const RowScores scores{reinterpret_cast<const uint4*>(args.scores.row(blockIdx.x)), groups};
  list_groups(scores, find_cutoff(scores, shape.budget_groups), selected);
}

template <int Dim>
void launch_scorer(const Queue& queue, const ScoredRows& args) {
  using Scorer = GroupScorer<Dim>;
  constexpr int kQueryBytes = 40 << 10;  // Two blocks fit a multiprocessor of any card.
  constexpr int kWaves = 2;
  const int pair_bytes = Scorer::pair_chunks(args.select.shape.heads) * kChunkBytes;
  const int rows = std::min(args.select.most_rows, 2 * std::max(kQueryBytes / pair_bytes, 1));
  const int runs = divide_up(args.scores.rows, rows);
  const int shares = std::min(divide_up(args.scores.columns, kWarps * Scorer::kGroups),
                              std::max(kWaves * 2 * queue.multiprocessors / runs, 1));
  launch<score_groups<Dim>>(queue, {dim3(runs, shares), kThreads, divide_up(rows, 2) * pair_bytes}, args,
                            rows);
}

}  // namespace

void index_tokens(const Queue& queue, const IndexTokensArgs& args) {
  launch<index_heads>(
      queue, {dim3(args.query.rows, args.shape.heads + 1), round_up(args.shape.head_dim, kWarpSize)}, args);
}

void select_groups(const Queue& queue, const SelectGroupsArgs& args, const WorkLimits& limits,
                   std::byte* workspace) {
  const int longest = args.longest > 0 ? args.longest : limits.context_length;
  const int columns = score_columns(args.shape, longest);
  const int room = static_cast<int>(sparse_workspace_bytes(limits) / sizeof(float) / columns);
  const int rows_at_once = divide_up(args.query.rows, divide_up(args.query.rows, room));
  const int dim = args.shape.head_dim;
  const auto score = dim <= 64 ? launch_scorer<64> : dim <= 128 ? launch_scorer<128> : launch_scorer<256>;
  for (int first = 0; first < args.query.rows; first += rows_at_once) {
    const int rows = std::min(rows_at_once, args.query.rows - first);
    const ScoredRows scored{args, first, {reinterpret_cast<float*>(workspace), rows, columns}};
    if (longest > args.shape.dense_length()) score(queue, scored);
    launch<choose_groups>(
        queue, {dim3(rows), rows <= queue.multiprocessors ? kMostChoosingThreads : kThreads}, scored);
  }
}

}  // namespace stoker::cuda
