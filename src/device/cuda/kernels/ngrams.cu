#include "device/cuda/kernels/ngrams.h"
#include "device/cuda/kernels/reduce.cuh"
#include "device/cuda/kernels/run.cuh"
#include "device/cuda/kernels/streams.h"

namespace stoker::cuda {
namespace {

constexpr int kThreads = 256;

// The grid is [rows, streams], and each thread has one run.
__global__ __launch_bounds__(kMaxStreamWidth /
                             kRun) void gate_ngram_rows(const __grid_constant__ GateNgramsArgs args) {
  admit_next_kernel();
  await_earlier_kernels();
  const int width = args.residual.width;
  const int row = blockIdx.x;
  const bool is_active = threadIdx.x * kRun < width;
  const int own = is_active ? threadIdx.x * kRun : 0;
  const int column = blockIdx.y * width + own;
  float* place = args.residual.row(blockIdx.y, row) + own;
  const auto total = [&](float share) { return reduce_block(is_active ? share : 0, Add{}); };
  const auto inverse_rms = [&](const Run& run) {
    return rsqrtf(total(run.squares()) / width + args.epsilon);
  };

  const Run residual = load(place);
  const Run key = load(args.keys_and_value, row, column);
  const float product =
      total((key * load(args.key_norm + column)).dot(residual * load(args.query_norm + column)));
  const float score = product * inverse_rms(key) * inverse_rms(residual) * rsqrtf(width);
  const float gate = sigmoid(copysignf(sqrtf(fmaxf(fabsf(score), kLeastNgramScore)), score));
  const Run whole = load(args.keys_and_value, row, args.residual.count * width + own);
  const Run value = Run::of([&](int i) { return whole.at[i] * gate; });
  const float scale = inverse_rms(value);
  if (!is_active) return;
  store(place, residual + value);
  store(args.out.row(row) + column,
        Run::of([&](int i) { return value.at[i] * scale; }) * load(args.out_norm + column));
}

// The grid is [tiles, channels].
__global__ __launch_bounds__(kThreads) void convolve_tiles(const __grid_constant__ ConvolveArgs args) {
  admit_next_kernel();
  const StateTile tile = args.tiles[blockIdx.x];
  const SequenceTiles sequence = args.sequences[tile.sequence];
  await_earlier_kernels();
  const int channel = blockIdx.y * kThreads + threadIdx.x;
  if (channel >= args.inputs.columns) return;
  const int width = args.residual.width;
  for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    float& residual = args.residual.row(channel / width, row)[channel % width];
    const float before = residual;
    const float sum = args.convolved(sequence, row, channel);
    residual = before + sum * sigmoid(sum);
  }
}

// The grid is [sequences, channels].
__global__ __launch_bounds__(kThreads) void save_convolution_states(
    const __grid_constant__ ConvolveArgs args) {
  admit_next_kernel();
  const SequenceTiles sequence = args.sequences[blockIdx.x];
  await_earlier_kernels();
  const int channel = blockIdx.y * kThreads + threadIdx.x;
  if (channel < args.inputs.columns) args.save_states(sequence, channel);
}

}  // namespace

void gate_ngrams(const Queue& queue, const GateNgramsArgs& args) {
  const ResidualStreams& residual = args.residual;
  launch<gate_ngram_rows>(
      queue, {dim3(residual.rows, residual.count), round_up(residual.width / kRun, kWarpSize)}, args);
}

void convolve(const Queue& queue, const ConvolveArgs& args) {
  const int blocks = divide_up(args.inputs.columns, kThreads);
  if (args.residual.data != nullptr)
    launch<convolve_tiles>(queue, {dim3(args.tile_count, blocks), kThreads}, args);
  launch<save_convolution_states>(queue, {dim3(args.sequence_count, blocks), kThreads}, args);
}

}  // namespace stoker::cuda
