// The delta rule for a tile of tokens at once. With S the state before the tile, D[i] the decay from the
// tile's start through token i, and d[i, j] that from after token j through token i:
//   A[i, j] = beta[i] * d[i, j] * (k[i] . k[j]) for j < i;  P[i, j] = d[i, j] * (q[i] . k[j]) for j <= i
//   U = (1 + A)^-1 * beta * (V - D * K S)     what the tokens write
//   out = D * Q S + P U
//   S = D[last] * S + K' (d[last, :] * U)
// All that does not depend on S is prepared for all tiles side by side; only the rest runs along a sequence.

#include <algorithm>

#include "device/cuda/kernels/recurrence_head.cuh"
#include "device/cuda/kernels/reduce.cuh"

namespace stoker::cuda {
namespace {

constexpr int kDim = kMaxRecurrentDim;
constexpr int kDimChunks = kDim / kChunkNumbers;
constexpr int kTokenChunks = kTileRows / kChunkNumbers;

struct alignas(16) PreparedRow {
  __half query[kDim];  // Of unit length, as is the key.
  __half key[kDim];
  __half solution[kTileRows];  // (1 + A)^-1 * beta
  __half scores[kTileRows];    // P
  __half value[kDim];          // The raw output takes its place.
};

struct alignas(16) Decays {
  float from_start;
  float to_end;
};

// Both are [value_heads, tokens].
struct Prepared {
  PreparedRow* rows;
  Decays* decays;

  __device__ Prepared of(const RecurrentHead& head, int first_row) const {
    const size_t first = size_t{1} * head.index * head.args.out.rows + first_row;
    return {rows + first, decays + first};
  }
};

using TokenTile = Tile<kTileRows>;

__device__ int lane() { return threadIdx.x % kWarpSize; }
__device__ uint32_t halves(float first, float second) { return bits_of(__floats2half2_rn(first, second)); }

// Where this lane points ldmatrix for the 16 x 16 block at `row` and `chunk`, to get it column by column.
__device__ uint32_t block_address(TokenTile tile, int row, int chunk) {
  return tile.chunk(row + lane() % 16, chunk + lane() / 16);
}

// sums[:, token] += left . tile[token, 16 columns from `chunk`], for the tokens from 16 * `first_block` on.
__device__ void add_row_products(SumFragment (&sums)[kTokenChunks], Fragment left, TokenTile tile, int chunk,
                                 int first_block = 0) {
#pragma unroll
  for (int block = first_block; block < kTileRows / 16; ++block) {
    const uint4 right = load_matrices(block_address(tile, 16 * block, chunk));
    multiply_add<__half>(sums[2 * block], left, right.x, right.z);
    multiply_add<__half>(sums[2 * block + 1], left, right.y, right.w);
  }
}

template <int Count>
__device__ Fragment as_operand(const SumFragment (&sums)[Count], int block) {
  const SumFragment& low = sums[2 * block];
  const SumFragment& high = sums[2 * block + 1];
  return {halves(low[0], low[1]), halves(low[2], low[3]), halves(high[0], high[1]), halves(high[2], high[3])};
}

namespace preparing {

constexpr int kThreads = kConvolvedRoles * kDim;

struct Shared {
  std::byte convolved[kConvolvedRoles * kDim * kTileRows * sizeof(__half)];  // A TokenTile.
  alignas(16) float overlaps[kTileRows][kTileRows + 4];                      // A
  float log_decays[kTileRows];                                               // Of D.
  float betas[kTileRows];

  __device__ __half* chunk(int row, int index) {
    return reinterpret_cast<__half*>(convolved + TokenTile{0}.chunk(row, index));
  }
};

static_assert(sizeof(Shared) <= kLeastSharedBytes);

// By one warp, with two tokens in each lane.
__device__ void sum_decays(Shared& shared, const RecurrentHead& head, const StateTile& tile, Decays* out) {
  const int first = 2 * lane();
  float steps[2];
  float betas[2];
  load_column(steps, head.args.projected, tile.first_row + first, tile.rows - first, head.dt_column());
  load_column(betas, head.args.projected, tile.first_row + first, tile.rows - first, head.beta_column());
  const float second_only = first + 1 < tile.rows ? head.log_decay(steps[1]) : 0;
  const float both = scan_lanes((first < tile.rows ? head.log_decay(steps[0]) : 0) + second_only);
  const float whole = __shfl_sync(kAllLanes, both, kWarpSize - 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float sum = i == 0 ? both - second_only : both;
    shared.log_decays[first + i] = sum;
    shared.betas[first + i] = sigmoid(betas[i]);
    if (first + i < tile.rows) out[first + i] = {expf(sum), expf(whole - sum)};
  }
}

// A thread takes one channel through all rows.
__device__ void convolve(Shared& shared, const RecurrentHead& head, const StateTile& tile) {
  constexpr int kInFlight = 32;
  const SequenceTiles sequence = head.args.sequences[tile.sequence];
  const Channel channel = head.channel(threadIdx.x / kDim, threadIdx.x % kDim);
  const int rows = channel.is_present ? tile.rows : 0;
  const float4 taps = channel.is_present ? head.taps(channel) : float4{};
  Window window{};
  if (channel.is_present) {
    window =
        head.window(channel, sequence.from, head.args.tiles[sequence.first_tile].first_row, tile.first_row);
  }
#pragma unroll 1
  for (int first = 0; first < kTileRows; first += kInFlight) {
    float inputs[kInFlight];
    load_column(inputs, head.args.projected, tile.first_row + first, rows - first, channel.column);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float result = window.advance(inputs[i], taps);
      shared.chunk(first + i, threadIdx.x / kChunkNumbers)[threadIdx.x % kChunkNumbers] =
          __float2half(first + i < rows ? result : 0);
    }
  }
}

// Scales queries and keys to unit length, and stores them and the values. Half a warp takes a vector.
__device__ void store_vectors(Shared& shared, int rows, PreparedRow* out) {
  const int role = threadIdx.x / kDim;
  const int chunk = threadIdx.x % kDimChunks;
#pragma unroll 4
  for (int row = threadIdx.x % kDim / kDimChunks; row < kTileRows; row += kDim / kDimChunks) {
    auto& bits = *reinterpret_cast<uint4*>(shared.chunk(row, role * kDimChunks + chunk));
    const auto widen = [](uint32_t pair) { return __half22float2(pair_of<__half2>(pair)); };
    const float2 pairs[] = {widen(bits.x), widen(bits.y), widen(bits.z), widen(bits.w)};
    float squares = 0;
#pragma unroll
    for (const float2 pair : pairs) squares += pair.x * pair.x + pair.y * pair.y;
    squares = reduce_lanes<kDimChunks>(squares, Add{});
    const float scale = role == kValue ? 1 : rsqrtf(squares + kUnitLengthEpsilon);
    const auto scaled = [&](int i) { return halves(pairs[i].x * scale, pairs[i].y * scale); };
    const uint4 result = {scaled(0), scaled(1), scaled(2), scaled(3)};
    bits = result;
    if (row >= rows) continue;
    __half* vector = role == kQuery ? out[row].query : role == kKey ? out[row].key : out[row].value;
    reinterpret_cast<uint4*>(vector)[chunk] = result;
  }
}

// By one warp: 16 rows of P for the queries, or of A for the keys.
__device__ void compare_with_keys(Shared& shared, int role, int first_row, int rows, PreparedRow* out) {
  const TokenTile tile{shared_address(shared.convolved)};
  SumFragment sums[kTokenChunks] = {};
#pragma unroll
  for (int chunk = 0; chunk < kDimChunks; chunk += 2) {
    add_row_products(sums, load_matrices(block_address(tile, first_row, role * kDimChunks + chunk)), tile,
                     kKey * kDimChunks + chunk);
  }
#pragma unroll
  for (int n = 0; n < kTokenChunks; ++n) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = first_row + 8 * half + lane() / 4;
      const int j = 8 * n + lane() % 4 * 2;
      const auto decayed = [&](int next) {
        const float decay = __expf(shared.log_decays[i] - shared.log_decays[j + next]);
        return j + next <= i ? sums[n][2 * half + next] * decay : 0;
      };
      if (role == kKey) {
        *reinterpret_cast<float2*>(&shared.overlaps[i][j]) = {shared.betas[i] * decayed(0),
                                                              shared.betas[i] * decayed(1)};
      } else if (i < rows) {
        *reinterpret_cast<uint32_t*>(out[i].scores + j) = halves(decayed(0), decayed(1));
      }
    }
  }
}

// Forward substitution, with one column of the result in each thread.
__device__ void solve(const Shared& shared, int rows, PreparedRow* out) {
  const int column = threadIdx.x;
  const float beta = shared.betas[column];
  float solved[kTileRows];
#pragma unroll
  for (int i = 0; i < kTileRows; ++i) {
    float sums[2] = {i == column ? beta : 0, 0};  // Two chains hide each other's latency.
#pragma unroll
    for (int j = 0; j < i; ++j) sums[j % 2] -= shared.overlaps[i][j] * solved[j];
    solved[i] = sums[0] + sums[1];
    if (i < rows) out[i].solution[column] = __float2half(solved[i]);
  }
}

// The grid is [value heads, tiles].
__global__ __launch_bounds__(kThreads, 2) void prepare_tiles(const __grid_constant__ GatedDeltaRuleArgs args,
                                                             Prepared all) {
  constexpr int kWarpsPerMatrix = kTileRows / 16;
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  admit_next_kernel();
  const RecurrentHead head{args, static_cast<int>(blockIdx.x)};
  const StateTile tile = args.tiles[args.decode_rows + blockIdx.y];
  const Prepared out = all.of(head, tile.first_row);
  const int warp = uniform_warp_index();
  await_earlier_kernels();

  if (warp == 0) sum_decays(shared, head, tile, out.decays);
  convolve(shared, head, tile);
  __syncthreads();
  store_vectors(shared, tile.rows, out.rows);
  __syncthreads();
  if (const int role = warp / kWarpsPerMatrix; role != kValue)
    compare_with_keys(shared, role, warp % kWarpsPerMatrix * 16, tile.rows, out.rows);
  __syncthreads();
  if (threadIdx.x < kTileRows) solve(shared, tile.rows, out.rows);
}

}  // namespace preparing

// A warp keeps 16 values' rows of the state in registers, so all its sums are [values, tokens or keys].
namespace chaining {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockValues = 16 * kWarps;

constexpr int kKeyChunk = offsetof(PreparedRow, key) / kChunkBytes;
constexpr int kSolutionChunk = offsetof(PreparedRow, solution) / kChunkBytes;
constexpr int kScoreChunk = offsetof(PreparedRow, scores) / kChunkBytes;
constexpr int kStagedChunks = offsetof(PreparedRow, value) / kChunkBytes;

struct TileBuffer {
  std::byte rows[kStagedChunks * kChunkBytes * kTileRows];  // A TokenTile.
  Decays decays[kTileRows];
};

static_assert(2 * sizeof(TileBuffer) <= kLeastSharedBytes);

using State = SumFragment[kDimChunks];
using ByToken = SumFragment[kTokenChunks];
using ValuePairs = uint32_t[kTokenChunks][2];  // As PreparedRow has them: two values of one token.

// Rows past the tile's end become zeros, which change nothing.
__device__ void fetch(TileBuffer& stage, Prepared from, int rows) {
  constexpr int kRowThreads = 8;
  const TokenTile tile{shared_address(stage.rows)};
#pragma unroll
  for (int row = threadIdx.x / kRowThreads; row < kTileRows; row += kThreads / kRowThreads) {
    const auto* source = reinterpret_cast<const uint4*>(from.rows + min(row, rows - 1));
#pragma unroll
    for (int slab = 0; slab < kStagedChunks / kRowThreads; ++slab) {
      const int chunk = slab * kRowThreads + threadIdx.x % kRowThreads;
      start_chunk_copy(tile.chunk(row, chunk), source + chunk, row < rows);
    }
  }
  if (const int row = threadIdx.x; row < kTileRows)
    start_chunk_copy(shared_address(stage.decays + row), from.decays + min(row, rows - 1), row < rows);
}

// Calls `visit(pair in memory, n, half)` for this lane's part of each sum n, transposed.
__device__ void for_value_pairs(PreparedRow* rows, int count, int first_value, auto visit) {
#pragma unroll
  for (int n = 0; n < kTokenChunks; ++n) {
    const int token = 8 * n + lane() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* pair = reinterpret_cast<uint32_t*>(rows[token].value + first_value + 8 * half) + lane() % 4;
      if (token < count) visit(*pair, n, half);
    }
  }
}

// Calls `visit(pair in memory, pair in registers)`.
__device__ void for_state_pairs(State& state, const RecurrentHead& head, StateId id, int first_value,
                                auto visit) {
  const DeltaNetShape& shape = head.args.shape;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int value = first_value + 8 * half + lane() / 4;
    auto* row = reinterpret_cast<float2*>(head.matrix(id) + value * shape.key_dim) + lane() % 4;
#pragma unroll
    for (int n = 0; n < kDimChunks; ++n) {
      if (value < shape.value_dim && 8 * n < shape.key_dim) visit(row[4 * n], state[n] + 2 * half);
    }
  }
}

__device__ void scale_tokens(ByToken& sums, const TileBuffer& stage, float Decays::* decay) {
#pragma unroll
  for (int n = 0; n < kTokenChunks; ++n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[n][i] *= stage.decays[8 * n + lane() % 4 * 2 + i % 2].*decay;
  }
}

// Replaces the values with the raw outputs.
__device__ void advance(State& state, const TileBuffer& stage, ValuePairs& values) {
  const TokenTile tile{shared_address(stage.rows)};
  ByToken surprise = {};
  ByToken out = {};
#pragma unroll
  for (int block = 0; block < kDim / 16; ++block) {
    const Fragment memory = as_operand(state, block);
    add_row_products(surprise, memory, tile, kKeyChunk + 2 * block);
    add_row_products(out, memory, tile, 2 * block);
  }
  scale_tokens(surprise, stage, &Decays::from_start);
  scale_tokens(out, stage, &Decays::from_start);
#pragma unroll
  for (int n = 0; n < kTokenChunks; ++n) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 value = __half22float2(pair_of<__half2>(transpose(values[n][half])));
      surprise[n][2 * half] = value.x - surprise[n][2 * half];
      surprise[n][2 * half + 1] = value.y - surprise[n][2 * half + 1];
    }
  }

  ByToken written = {};
#pragma unroll
  for (int block = 0; block < kTileRows / 16; ++block)
    add_row_products(written, as_operand(surprise, block), tile, kSolutionChunk + 2 * block, block);
#pragma unroll
  for (int block = 0; block < kTileRows / 16; ++block)
    add_row_products(out, as_operand(written, block), tile, kScoreChunk + 2 * block, block);
#pragma unroll
  for (int n = 0; n < kTokenChunks; ++n) {
    values[n][0] = transpose(halves(out[n][0], out[n][1]));
    values[n][1] = transpose(halves(out[n][2], out[n][3]));
  }

  scale_tokens(written, stage, &Decays::to_end);
  const float kept = stage.decays[0].from_start * stage.decays[0].to_end;
#pragma unroll
  for (SumFragment& sum : state) {
#pragma unroll
    for (float& number : sum) number *= kept;
  }
#pragma unroll
  for (int block = 0; block < kTileRows / 16; ++block) {
    const Fragment left = as_operand(written, block);
#pragma unroll
    for (int n = 0; n < kDimChunks; n += 2) {
      const uint4 keys = load_matrices_transposed(block_address(tile, 16 * block, kKeyChunk + n));
      multiply_add<__half>(state[n], left, keys.x, keys.y);
      multiply_add<__half>(state[n + 1], left, keys.z, keys.w);
    }
  }
}

__device__ void save_windows(const RecurrentHead& head, StateId from, int first_row, const StateTile& tile) {
  static_assert(kThreads == kDim);
#pragma unroll 1
  for (int role = 0; role < kConvolvedRoles; ++role) {
    const Channel channel = head.channel(role, threadIdx.x);
    if (!channel.is_present) continue;
    head.save(head.window(channel, from, first_row, tile.first_row + tile.rows), channel, tile.save_to);
  }
}

// The grid is [parts of the values, value heads, sequences].
__global__ __launch_bounds__(kThreads) void chain_tiles(const __grid_constant__ GatedDeltaRuleArgs args,
                                                        Prepared all) {
  auto* stages = reinterpret_cast<TileBuffer*>(shared_memory);
  admit_next_kernel();
  const RecurrentHead head{args, static_cast<int>(blockIdx.y)};
  const SequenceTiles sequence = args.sequences[args.decode_rows + blockIdx.z];
  const StateTile* tiles = args.tiles + sequence.first_tile;
  const int first_value = blockIdx.x * kBlockValues + 16 * uniform_warp_index();
  State state = {};
  if (sequence.from != kNoState) {
    for_state_pairs(state, head, sequence.from, first_value, [](float2 stored, float* pair) {
      pair[0] = stored.x;
      pair[1] = stored.y;
    });
  }
  StateTile next = tiles[0];
  const int first_row = next.first_row;
  await_earlier_kernels();

  fetch(stages[0], all.of(head, first_row), next.rows);
#pragma unroll 1
  for (int i = 0; i < sequence.tiles; ++i) {
    const StateTile tile = next;
    next = tiles[min(i + 1, sequence.tiles - 1)];
    PreparedRow* rows = all.of(head, tile.first_row).rows;
    ValuePairs values = {};
    for_value_pairs(rows, tile.rows, first_value,
                    [&](uint32_t pair, int n, int half) { values[n][half] = pair; });
    finish_chunk_copies();
    __syncthreads();
    if (i + 1 < sequence.tiles) fetch(stages[(i + 1) % 2], all.of(head, next.first_row), next.rows);

    advance(state, stages[i % 2], values);
    for_value_pairs(rows, tile.rows, first_value,
                    [&](uint32_t& pair, int n, int half) { pair = values[n][half]; });
    if (tile.save_to == kNoState) continue;
    for_state_pairs(state, head, tile.save_to, first_value,
                    [](float2& stored, const float* pair) { stored = {pair[0], pair[1]}; });
    if (blockIdx.x == 0) save_windows(head, sequence.from, first_row, tile);
  }
}

}  // namespace chaining

constexpr int kFinishRows = 8;

// The grid is [rows / kFinishRows, value heads], and a thread has one value of each of these rows.
__global__ __launch_bounds__(kDim) void finish_rows(const __grid_constant__ GatedDeltaRuleArgs args,
                                                    Prepared all) {
  __shared__ float squares[kFinishRows][kDim / kWarpSize];
  admit_next_kernel();
  const RecurrentHead head{args, static_cast<int>(blockIdx.y)};
  const int first_row = args.decode_rows + blockIdx.x * kFinishRows;
  const int dim = threadIdx.x;
  const int rows = dim < args.shape.value_dim ? args.out.rows - first_row : 0;
  const PreparedRow* prepared = all.of(head, first_row).rows;
  const float query_scale = rsqrtf(args.shape.key_dim);
  await_earlier_kernels();

  float raw[kFinishRows];
  float gates[kFinishRows];
#pragma unroll
  for (int i = 0; i < kFinishRows; ++i)
    raw[i] = i < rows ? __half2float(prepared[i].value[dim]) * query_scale : 0;
  load_column(gates, args.projected, first_row, rows, head.gate_column(dim));
#pragma unroll
  for (int i = 0; i < kFinishRows; ++i) {
    const float sum = reduce_lanes(raw[i] * raw[i], Add{});
    if (lane() == 0) squares[i][dim / kWarpSize] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kFinishRows; ++i) {
    float sum = 0;
#pragma unroll
    for (const float part : squares[i]) sum += part;
    if (i < rows) head.store_output(first_row + i, dim, raw[i], sum, gates[i]);
  }
}

static_assert(sizeof(PreparedRow) + sizeof(Decays) == kTiledTokenBytes);

}  // namespace

void delta_rule_prefill(const Queue& queue, const GatedDeltaRuleArgs& args, std::byte* workspace) {
  const int heads = args.shape.value_heads;
  auto* rows = reinterpret_cast<PreparedRow*>(workspace);
  const Prepared prepared{rows, reinterpret_cast<Decays*>(rows + size_t{1} * heads * args.out.rows)};
  launch<preparing::prepare_tiles>(
      queue,
      {dim3(heads, args.tile_count - args.decode_rows), preparing::kThreads, sizeof(preparing::Shared)}, args,
      prepared);
  const dim3 chains(divide_up(args.shape.value_dim, chaining::kBlockValues), heads,
                    args.sequence_count - args.decode_rows);
  // Blocks that start early would crowd on the first multiprocessors to come free, and leave others idle.
  const bool are_few = static_cast<int>(chains.x * chains.y * chains.z) <= queue.multiprocessors;
  const int shared_bytes =
      std::max<int>(2 * sizeof(chaining::TileBuffer), are_few ? queue.shared_bytes_per_block * 2 / 3 : 0);
  launch<chaining::chain_tiles>(queue, {chains, chaining::kThreads, shared_bytes}, args, prepared);
  launch<finish_rows>(queue, {dim3(divide_up(args.out.rows - args.decode_rows, kFinishRows), heads), kDim},
                      args, prepared);
}

}  // namespace stoker::cuda
