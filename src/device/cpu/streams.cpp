#include "device/cpu/streams.h"

#include <cmath>

namespace stoker::cpu {
namespace {

StreamKernels stream_kernels_for([[maybe_unused]] InstructionSet level) {
#ifdef __x86_64__
  if (level >= InstructionSet::kAvx512) return avx512::stream_kernels();
  if (level == InstructionSet::kAvx2) return avx2::stream_kernels();
#endif
  return portable::stream_kernels();
}

void convolve_tile(const ConvolveArgs& args, const StateTile& tile, int stream) {
  const int width = args.residual.width;
  for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    float* residual = args.residual.row(stream, row);
    for (int i = 0; i < width; ++i) {
      const float sum = args.convolved(args.sequences[tile.sequence], row, stream * width + i);
      residual[i] += sum / (1 + std::exp(-sum));
    }
  }
}

}  // namespace

StreamOperations::StreamOperations(InstructionSet level, ThreadPool& pool)
    : kernels_(stream_kernels_for(level)), pool_(pool) {}

void StreamOperations::inject(const InjectArgs& args) {
  pool_.for_each(args.residual.rows, 1, [&](int row, int /*thread*/) { kernels_.inject(args, row); });
}

void StreamOperations::mix(const MixStreamsArgs& args, Device& multiplier) {
  const int rows = args.out.rows;
  pool_.for_each(rows, 1, [&](int row, int /*thread*/) { kernels_.normalize(args, row); });
  const PartialSums down = multiplier.multiply(args.normalized, *args.down);
  pool_.for_each(rows, 1, [&](int row, int /*thread*/) { kernels_.activate(args, down, row); });
  const PartialSums up = multiplier.multiply(args.low_rank, *args.up);
  pool_.for_each(rows, 1, [&](int row, int /*thread*/) { kernels_.blend(args, up, row); });
}

void StreamOperations::gate_ngrams(const GateNgramsArgs& args) {
  pool_.for_each(args.out.rows, 1, [&](int row, int /*thread*/) { kernels_.gate_ngrams(args, row); });
}

void StreamOperations::convolve(const ConvolveArgs& args) {
  const int streams = args.residual.data ? args.residual.count : 0;
  pool_.for_each(args.tile_count * streams, 1, [&](int task, int /*thread*/) {
    convolve_tile(args, args.tiles[task / streams], task % streams);
  });
  pool_.for_each(args.sequence_count, 1, [&](int sequence, int /*thread*/) {
    for (int channel = 0; channel < args.inputs.columns; ++channel)
      args.save_states(args.sequences[sequence], channel);
  });
}

}  // namespace stoker::cpu
