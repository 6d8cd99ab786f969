#include "device/cpu/streams.h"

#include <cmath>

#include "device/cpu/kernels/activations.h"
#include "device/cpu/kernels/sums.h"

// Hyper-connections, and the gate of n-gram embeddings.
namespace stoker::cpu::STOKER_ISA {
namespace {

[[gnu::flatten]] void inject_row(const InjectArgs& args, int row) {
  const SumsRow addend(args.addend, row);
  for (int stream = 0; stream < args.residual.count; ++stream) {
    float* residual = args.residual.row(stream, row);
    const float weight = args.injection.row(row)[stream];
    for_vectors(args.residual.width, [&](int i, int lanes) {
      store(residual + i, load(residual + i, lanes) + addend.at(i, lanes) * weight, lanes);
    });
  }
}

[[gnu::flatten]] void normalize_streams(const MixStreamsArgs& args, int out_row) {
  const ResidualStreams& residual = args.pending.residual;
  const int row = args.picked_rows ? args.picked_rows[out_row] : out_row;
  if (args.pending.addend.data) inject_row(args.pending, row);
  for (int stream = 0; stream < residual.count; ++stream) {
    const int first = stream * residual.width;
    rms_normalize(residual.row(stream, row), residual.width, args.norm + first, args.epsilon,
                  row_of(args.normalized, out_row) + first);
  }
}

[[gnu::flatten]] void activate_low_rank(const MixStreamsArgs& args, const PartialSums& down, int row) {
  const SumsRow sums(down, row);
  const int rank = args.low_rank.columns;
  const auto streams = static_cast<float>(args.pending.residual.count);
  for_vectors(rank, [&](int i, int lanes) {
    store(row_of(args.low_rank, row) + i, silu(sums.at(i, lanes) / streams), lanes);
  });
  for_vectors(std::min(down.columns - rank, args.pending.residual.count), [&](int i, int lanes) {
    store(args.pending.injection.row(row) + i, 2 * sigmoid(sums.at(rank + i, lanes) / streams), lanes);
  });
}

[[gnu::flatten]] void blend_streams(const MixStreamsArgs& args, const PartialSums& up, int row) {
  const SumsRow gates(up, row);
  const float* normalized = row_of(args.normalized, row);
  const int streams = args.pending.residual.count;
  const int width = args.out.columns;
  for_vectors(width, [&](int i, int lanes) {
    Floats sum{};
    for (int column = i; column < streams * width; column += width)
      sum = fma(sigmoid(gates.at(column, lanes)), load(normalized + column, lanes), sum);
    store(row_of(args.out, row) + i, sum / static_cast<float>(streams), lanes);
  });
}

[[gnu::flatten]] void gate_ngrams_of_row(const GateNgramsArgs& args, int row) {
  const SumsRow projected(args.keys_and_value, row);
  const int width = args.residual.width;
  for (int stream = 0; stream < args.residual.count; ++stream) {
    const int first = stream * width;
    float* residual = args.residual.row(stream, row);
    float* out = args.out.row(row) + first;  // It holds the key for a while.
    for_vectors(width, [&](int i, int lanes) { store(out + i, projected.at(first + i, lanes), lanes); });
    rms_normalize(out, width, args.key_norm + first, args.epsilon, out);
    for_vectors(width, [&](int i, int lanes) {
      store(out + i, load(out + i, lanes) * load(args.query_norm + first + i, lanes), lanes);
    });
    const float score =
        dot(out, residual, width) / std::sqrt(dot(residual, residual, width) + args.epsilon * width);
    const float root = std::copysign(std::sqrt(std::max(std::abs(score), kLeastNgramScore)), score);
    const Floats gate = sigmoid(splat(root));
    for_vectors(width, [&](int i, int lanes) {
      const Floats value = projected.at(args.residual.count * width + i, lanes) * gate;
      store(residual + i, load(residual + i, lanes) + value, lanes);
      store(out + i, value, lanes);
    });
    rms_normalize(out, width, args.out_norm + first, args.epsilon, out);
  }
}

}  // namespace

StreamKernels stream_kernels() {
  return {inject_row, normalize_streams, activate_low_rank, blend_streams, gate_ngrams_of_row};
}

}  // namespace stoker::cpu::STOKER_ISA
