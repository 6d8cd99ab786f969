#include "blocks/ngram_embedding.h"

#include "device/stream_operations.h"

namespace stoker {

void NgramEmbedding::declare(Declarations& declarations) {
  state = {.channels = keys_and_value.parts.front().rows.count,
           .history = (kConvolutionTaps - 1) * rows.table->shape().tokens};
  declarations.add_all(rows, state, keys_and_value, key_norm, query_norm, convolution_norm, convolution);
  declarations.add(embeddings, keys_and_value.inputs());
  declarations.add(values, state.channels, sizeof(float));
}

void NgramEmbedding::run(Device& device, const Batch& batch, Streams& streams) const {
  streams.add_output(device);
  if (batch.folding.sequence_count > 0) convolve(device, state.log, batch.folding, {});
  const Activations looked_up = embeddings.rows(streams.rows);
  const View<float> normalized = values.view<float>(batch.rows);
  rows.fetch(batch, looked_up);
  device.gate_ngrams({.keys_and_value = device.multiply(looked_up, *keys_and_value),
                      .residual = streams.residuals(),
                      .key_norm = key_norm.loaded,
                      .query_norm = query_norm.loaded,
                      .out_norm = convolution_norm.loaded,
                      .epsilon = epsilon,
                      .out = normalized});
  if (const auto [moves, count] = batch.to_log; count > 0) {
    device.copy_rows({.from = sums_of(normalized), .to = state.log, .moves = moves, .move_count = count});
  }
  convolve(device, normalized, batch.tiling, streams.residuals());
}

void NgramEmbedding::convolve(Device& device, View<float> inputs, const Batch::Tiling& tiling,
                              ResidualStreams residual) const {
  device.convolve({.inputs = inputs,
                   .taps = convolution.loaded,
                   .dilation = rows.table->shape().tokens,
                   .states = state.states,
                   .sequences = tiling.sequences,
                   .tiles = tiling.tiles,
                   .sequence_count = tiling.sequence_count,
                   .tile_count = tiling.tile_count,
                   .residual = residual});
}

}  // namespace stoker
