#include "device/cuda/kernels/recurrence_state.cuh"

namespace stoker::cuda {
namespace {

// The grid is [value heads, sequences]. The state arrives while the projection is still being computed.
__global__ __launch_bounds__(StateRow::kThreads,
                             2) void advance_states(const __grid_constant__ GatedDeltaRuleArgs args) {
  __shared__ __align__(16) Convolved convolved;
  __shared__ float answers[kMaxRecurrentDim];
  __shared__ float gates[kMaxRecurrentDim];
  __shared__ float beta;
  __shared__ float decay;
  admit_next_kernel();
  const RecurrentHead head{args, static_cast<int>(blockIdx.x)};
  const int row = blockIdx.y;
  const StateId from = args.sequences[row].from;
  const StateTile tile = args.tiles[row];
  if (tile.rows == 0) return await_earlier_kernels();

  StateRow state(head, from);

  // Each quarter of the block fetches one of query, key, value and gate.
  const int role = threadIdx.x / kMaxRecurrentDim;
  const int dim = threadIdx.x % kMaxRecurrentDim;
  if (role == kConvolvedRoles) {
    prefetch(args.norm + min(dim, args.shape.value_dim - 1));
    if (dim < 2) prefetch((dim == 0 ? args.dt_bias : args.decay_rates) + head.index);
    await_earlier_kernels();
    const int gate_column = head.gate_column(min(dim, args.shape.value_dim - 1));
    const float scalar = load_number(args.projected, row, dim == 0 ? head.beta_column() : head.dt_column());
    gates[dim] = load_number(args.projected, row, gate_column);
    if (dim == 0) beta = sigmoid(scalar);
    if (dim == 1) decay = expf(head.log_decay(scalar));
  } else if (const Channel channel = head.channel(role, dim); channel.is_present) {
    const float4 taps = head.taps(channel);
    Window window = head.window(channel, from, row, row);
    await_earlier_kernels();
    convolved[role][dim] = window.advance(load_number(args.projected, row, channel.column), taps);
    if (tile.save_to != kNoState) head.save(window, channel, tile.save_to);
  } else {
    convolved[role][dim] = 0;
  }
  __syncthreads();

  const float answer = state.advance(convolved, TokenFactors::of(convolved, args.shape.key_dim, beta, decay));
  if (StateRow::leads()) answers[state.value()] = answer;
  if (tile.save_to != kNoState) state.save(tile.save_to);
  __syncthreads();
  if (role > 0) return;
  const float squares = head.sum_of_squares(answers);
  if (dim < args.shape.value_dim) head.store_output(row, dim, answers[dim], squares, gates[dim]);
}

}  // namespace

void delta_rule_decode(const Queue& queue, const GatedDeltaRuleArgs& args) {
  launch<advance_states>(queue, {dim3(args.shape.value_heads, args.decode_rows), StateRow::kThreads}, args);
}

}  // namespace stoker::cuda
