#include "base/arithmetic.h"
#include "device/cuda/kernels/recurrence_state.cuh"
#include "device/cuda/kernels/tile.cuh"

// A prompt, one token after the other, with the arithmetic of decode. All that does not depend on the state
// is done for all tokens side by side, before and after the scan.
namespace stoker::cuda {
namespace {

using ScanRow = SpacedStateRow<kWarpSize / StateRow::kLanes>;

constexpr int kPrepareThreads = kConvolvedRoles * kMaxRecurrentDim;
constexpr int kScanThreads = kMaxRecurrentDim;
constexpr int kScanBlocks = StateRow::kThreads / kScanThreads;  // Of a head. Its rows are independent.
constexpr int kFinishThreads = 512;
constexpr int kRowsAtOnce = 8;

// One token in one head. The scan replaces its values by the answers to its query. It fills whole sectors of
// L2, as a partial write would first read the rest.
struct alignas(32) Token {
  Convolved convolved;
  TokenFactors factors;
};
static_assert(sizeof(Token) == kScannedTokenBytes);

// In memory, they are [value heads, rows].
__device__ Token* tokens_of(const RecurrentHead& head, Token* all) {
  return all + size_t{1} * head.index * head.args.out.rows;
}

// The grid is [value heads, tiles].
__global__ __launch_bounds__(kPrepareThreads) void prepare_tokens(
    const __grid_constant__ GatedDeltaRuleArgs args, Token* all) {
  const RecurrentHead head{args, static_cast<int>(blockIdx.x)};
  const StateTile tile = args.tiles[args.decode_rows + blockIdx.y];
  const SequenceTiles sequence = args.sequences[tile.sequence];
  Token* tokens = tokens_of(head, all) + tile.first_row;
  const int role = threadIdx.x / kMaxRecurrentDim;
  const int dim = threadIdx.x % kMaxRecurrentDim;
  const Channel channel = head.channel(role, dim);
  const float4 taps = channel.is_present ? head.taps(channel) : float4{};
  await_earlier_kernels();

  const int sequence_start = args.tiles[sequence.first_tile].first_row;
  Window window =
      channel.is_present ? head.window(channel, sequence.from, sequence_start, tile.first_row) : Window{};
  for (int done = 0; done < tile.rows; done += kRowsAtOnce) {
    float inputs[kRowsAtOnce];
    load_column(inputs, args.projected, tile.first_row + done, channel.is_present ? tile.rows - done : 0,
                channel.column);
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (done + i < tile.rows) tokens[done + i].convolved[role][dim] = window.advance(inputs[i], taps);
    }
  }
  __shared__ float betas[kTileRows];
  __shared__ float decays[kTileRows];
  if (const int row = tile.first_row + dim; dim < tile.rows) {
    if (role == 0) betas[dim] = sigmoid(load_number(args.projected, row, head.beta_column()));
    if (role == 1) decays[dim] = expf(head.log_decay(load_number(args.projected, row, head.dt_column())));
  }
  __syncthreads();

  // A warp loads all of its rows before it stores any.
  constexpr int kWarps = kPrepareThreads / kWarpSize;
  TokenFactors factors[divide_up(kTileRows, kWarps)];
  const auto row_of = [&](int turn) { return min(turn * kWarps + uniform_warp_index(), tile.rows - 1); };
#pragma unroll
  for (int turn = 0; turn < divide_up(kTileRows, kWarps); ++turn) {
    const int i = row_of(turn);
    factors[turn] = TokenFactors::of(tokens[i].convolved, args.shape.key_dim, betas[i], decays[i]);
  }
#pragma unroll
  for (int turn = 0; turn < divide_up(kTileRows, kWarps); ++turn) {
    const int i = row_of(turn);
    if (threadIdx.x % kWarpSize == 0) tokens[i].factors = factors[turn];
  }
}

// The grid is [kScanBlocks, value heads, sequences]. The next tokens arrive while these pass over the state.
__global__ __launch_bounds__(kScanThreads,
                             2) void scan_tokens(const __grid_constant__ GatedDeltaRuleArgs args,
                                                 Token* all) {
  __shared__ Token staged[2][kRowsAtOnce];
  const RecurrentHead head{args, static_cast<int>(blockIdx.y)};
  const SequenceTiles sequence = args.sequences[args.decode_rows + blockIdx.z];
  const StateTile* tiles = args.tiles + sequence.first_tile;
  const int start = tiles[0].first_row;
  const int rows = tiles[sequence.tiles - 1].first_row + tiles[sequence.tiles - 1].rows - start;
  Token* tokens = tokens_of(head, all) + start;
  const auto fetch = [&](int first, int stage) {
    const int bytes = min(kRowsAtOnce, rows - first) * static_cast<int>(sizeof(Token));
    const uint32_t to = shared_address(staged[stage]);
    const auto* from = reinterpret_cast<const std::byte*>(tokens + first);
#pragma unroll
    for (int turn = 0; turn < sizeof(staged[0]); turn += kScanThreads * kChunkBytes) {
      if (const int offset = turn + threadIdx.x * kChunkBytes; offset < bytes)
        start_chunk_copy(to + offset, from + offset, true);
    }
  };
  await_earlier_kernels();
  ScanRow state(head, sequence.from, blockIdx.x * kScanThreads / StateRow::kLanes);
  fetch(0, 0);

  int done = 0;
  int stage = 0;
  for (int index = 0; index < sequence.tiles; ++index) {
    const StateTile tile = tiles[index];
    for (const int end = done + tile.rows; done < end; stage ^= 1) {
      const int count = min(kRowsAtOnce, end - done);
      finish_chunk_copies();
      __syncthreads();
      fetch(done + count, stage ^ 1);
      float* answers = &tokens[done].convolved[kValue][state.value()];
      const auto take = [&](int i) {
        const float answer = state.advance(staged[stage][i].convolved, staged[stage][i].factors);
        if (ScanRow::leads()) answers[i * sizeof(Token) / sizeof(float)] = answer;
      };
      if (count == kRowsAtOnce) {
        // Unrolled, one token's answer is summed while the next waits for its own sums.
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) take(i);
      } else {
#pragma unroll 1
        for (int i = 0; i < count; ++i) take(i);
      }
      done += count;
    }
    if (tile.save_to == kNoState) continue;
    state.save(tile.save_to);
    // Only here, since the kernel before may still have needed the past inputs that these replace.
    const Channel channel = head.channel(blockIdx.x, threadIdx.x);
    if (blockIdx.x < kConvolvedRoles && channel.is_present)
      head.save(head.window(channel, sequence.from, start, start + done), channel, tile.save_to);
  }
}

// The grid is [value heads, tiles], with a warp for each row in turn.
__global__ __launch_bounds__(kFinishThreads) void finish_tokens(
    const __grid_constant__ GatedDeltaRuleArgs args, Token* all) {
  const RecurrentHead head{args, static_cast<int>(blockIdx.x)};
  const StateTile tile = args.tiles[args.decode_rows + blockIdx.y];
  await_earlier_kernels();
  for (int i = threadIdx.x / kWarpSize; i < tile.rows; i += kFinishThreads / kWarpSize) {
    const int row = tile.first_row + i;
    const float* answers = tokens_of(head, all)[row].convolved[kValue];
    const float squares = head.sum_of_squares(answers);
#pragma unroll 4
    for (int dim = threadIdx.x % kWarpSize; dim < args.shape.value_dim; dim += kWarpSize)
      head.store_output(row, dim, answers[dim], squares,
                        load_number(args.projected, row, head.gate_column(dim)));
  }
}

}  // namespace

// None of these admits the next kernel early. Its blocks would crowd on the first multiprocessors to come
// free.
void delta_rule_scan(const Queue& queue, const GatedDeltaRuleArgs& args, std::byte* workspace) {
  auto* tokens = reinterpret_cast<Token*>(workspace);
  const int heads = args.shape.value_heads;
  const dim3 tiles(heads, args.tile_count - args.decode_rows);
  launch<prepare_tokens>(queue, {tiles, kPrepareThreads}, args, tokens);
  launch<scan_tokens>(queue, {dim3(kScanBlocks, heads, args.sequence_count - args.decode_rows), kScanThreads},
                      args, tokens);
  launch<finish_tokens>(queue, {tiles, kFinishThreads}, args, tokens);
}

}  // namespace stoker::cuda
