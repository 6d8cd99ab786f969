#include "base/index_range.h"
#include "device/cuda/kernels/recurrence_state.cuh"

namespace stoker::cuda {
namespace {

// Rows whose inputs are fetched together. With more, the registers would spill.
constexpr int kRowsAtOnce = 4;

struct Shared {
  __align__(16) Convolved convolved[kRowsAtOnce];
  float gates[kRowsAtOnce][kMaxRecurrentDim];
  float answers[kRowsAtOnce][kMaxRecurrentDim];
  TokenFactors factors[kRowsAtOnce];
};

__device__ void fetch_gates(Shared& shared, const RecurrentHead& head, IndexRange rows, int dim) {
  const PartialSums& projected = head.args.projected;
  const int row = dim / 2;
  const bool is_beta = dim % 2 == 0;
  const float scalar = row < rows.count ? load_number(projected, rows.first + row,
                                                      is_beta ? head.beta_column() : head.dt_column())
                                        : 0;
  float gates[kRowsAtOnce];
  load_column(gates, projected, rows.first, rows.count,
              head.gate_column(min(dim, head.args.shape.value_dim - 1)));
#pragma unroll
  for (int i = 0; i < kRowsAtOnce; ++i) shared.gates[i][dim] = gates[i];
  if (row >= rows.count) return;
  if (is_beta) {
    shared.factors[row].beta = sigmoid(scalar);
  } else {
    shared.factors[row].decay = expf(head.log_decay(scalar));
  }
}

// One warp for each row, here and below.
__device__ void complete_factors(Shared& shared, const RecurrentHead& head, int rows) {
  const int row = threadIdx.x / kWarpSize;
  if (row >= rows) return;
  TokenFactors& factors = shared.factors[row];
  const TokenFactors whole =
      TokenFactors::of(shared.convolved[row], head.args.shape.key_dim, factors.beta, factors.decay);
  if (threadIdx.x % kWarpSize == 0) factors = whole;
}

__device__ void store_outputs(const Shared& shared, const RecurrentHead& head, IndexRange rows) {
  const int row = threadIdx.x / kWarpSize;
  if (row >= rows.count) return;
  const int first_dim = threadIdx.x % kWarpSize;
  const int dims = head.args.shape.value_dim;
  const float* answers = shared.answers[row];
  const float squares = head.sum_of_squares(answers);
  for (int dim = first_dim; dim < dims; dim += kWarpSize)
    head.store_output(rows.first + row, dim, answers[dim], squares, shared.gates[row][dim]);
}

// The grid is [value heads, sequences]. The state stays in registers while the rows pass over it.
__global__ __launch_bounds__(StateRow::kThreads,
                             2) void advance_by_rows(const __grid_constant__ GatedDeltaRuleArgs args) {
  __shared__ Shared shared;
  admit_next_kernel();
  const RecurrentHead head{args, static_cast<int>(blockIdx.x)};
  const SequenceTiles sequence = args.sequences[blockIdx.y];
  if (sequence.tiles == 0) return await_earlier_kernels();
  StateRow state(head, sequence.from);

  // Each quarter of the block fetches one of query, key, value and gate.
  const int role = threadIdx.x / kMaxRecurrentDim;
  const int dim = threadIdx.x % kMaxRecurrentDim;
  const Channel channel = head.channel(role, dim);
  const bool convolves = role < kConvolvedRoles && channel.is_present;
  Window window = convolves ? head.window(channel, sequence.from, 0, 0) : Window{};
  if (convolves) prefetch(args.convolution + channel.column * kConvolutionTaps);
  if (role == kConvolvedRoles) prefetch(args.norm + min(dim, args.shape.value_dim - 1));
  await_earlier_kernels();

  for (int index = sequence.first_tile; index < sequence.first_tile + sequence.tiles; ++index) {
    const StateTile tile = args.tiles[index];
    for (int done = 0; done < tile.rows; done += kRowsAtOnce) {
      const IndexRange rows{tile.first_row + done, min(tile.rows - done, kRowsAtOnce)};
      __syncthreads();  // The outputs of the rows before have been stored.
      if (role == kConvolvedRoles) {
        fetch_gates(shared, head, rows, dim);
      } else {
        float inputs[kRowsAtOnce];
        load_column(inputs, args.projected, rows.first, convolves ? rows.count : 0, channel.column);
        const float4 taps = convolves ? head.taps(channel) : float4{};
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) {
          if (i < rows.count) shared.convolved[i][role][dim] = window.advance(inputs[i], taps);
        }
      }
      __syncthreads();
      complete_factors(shared, head, rows.count);
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < rows.count; ++i) {
        const float answer = state.advance(shared.convolved[i], shared.factors[i]);
        if (StateRow::leads()) shared.answers[i][state.value()] = answer;
      }
      if (args.out.data == nullptr) continue;
      __syncthreads();
      store_outputs(shared, head, rows);
    }
    if (tile.save_to == kNoState) continue;
    state.save(tile.save_to);
    if (convolves) head.save(window, channel, tile.save_to);
  }
}

}  // namespace

void delta_rule_by_rows(const Queue& queue, const GatedDeltaRuleArgs& args) {
  launch<advance_by_rows>(queue, {dim3(args.shape.value_heads, args.sequence_count), StateRow::kThreads},
                          args);
}

}  // namespace stoker::cuda
