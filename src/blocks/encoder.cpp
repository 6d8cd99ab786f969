#include "blocks/encoder.h"

#include <utility>

namespace stoker {

void PositionEmbedding::run(Device& device, const Batch& batch, Streams& streams) const {
  const View<float> residual = streams.residual();
  for (const auto& [table, moves] : {std::pair{&types, batch.token_types}, {&positions, batch.positions}}) {
    device.copy_rows(
        {.from = {.data = table->loaded, .rows = total_rows(table->parts), .columns = residual.columns},
         .to = residual,
         .adds = true,
         .moves = moves,
         .move_count = residual.rows});
  }
}

void LayerNorm::run(Device& device, const Batch& batch, Streams& streams) const {
  if (is_final) {
    if (streams.rows != batch.output_rows) streams.add_output(device);
    streams.rows = batch.output_rows;
  }
  streams.input.rows = is_final ? batch.outputs : streams.rows.count;
  if (streams.input.rows == 0) return;
  device.layer_norm({.residual = streams.residual(),
                     .addend = std::exchange(streams.output, {}),
                     .addend_bias = output_bias.loaded,
                     .weight = weight.loaded,
                     .bias = bias.loaded,
                     .epsilon = epsilon,
                     .picked_rows = is_final ? batch.picked_rows : nullptr,
                     .out = streams.input,
                     .is_pre_norm = is_pre_norm});
}

void Dense::declare(Declarations& declarations) {
  declarations.add_all(matrix, bias);
  declarations.add(result, matrix.outputs());
}

void Dense::run(Device& device, const Batch& /*batch*/, Streams& streams) const {
  streams.input = apply(device, streams.input);
}

Activations Dense::apply(Device& device, Activations x) const {
  const Activations out = result.rows({0, x.rows});
  device.linear({x, &*matrix, bias.loaded, nonlinearity, out});
  return out;
}

void BidirectionalAttention::declare(Declarations& declarations) {
  qkv.declare(declarations);
  declarations.add(output);
  declarations.add(attended, output.inputs());
  if (!patch_rope.spec.frequencies.empty()) declarations.add(patch_rope);
  declarations.bidirectional_heads = shape;
}

void BidirectionalAttention::run(Device& device, const Batch& batch, Streams& streams) const {
  const Activations out = attended.rows({0, batch.rows});
  const Activations heads = qkv.result.rows({0, batch.rows});
  if (patch_rope.frequencies) {
    device.rotate_patches({device.multiply(streams.input, *qkv.matrix), qkv.bias.loaded, shape.head_dim,
                           patch_rope.frequencies, batch.patches, heads});
  } else {
    qkv.apply(device, streams.input);
  }
  device.attend_bidirectional({.qkv = heads,
                               .heads = shape.heads,
                               .head_dim = shape.head_dim,
                               .sequences = batch.full.sequences,
                               .sequence_count = batch.sequences,
                               .most_rows = batch.most_rows,
                               .out = out});
  streams.output = device.multiply(out, *output);
}

void FeedForward::declare(Declarations& declarations) {
  up.declare(declarations);
  declarations.add(down);
}

void FeedForward::run(Device& device, const Batch& /*batch*/, Streams& streams) const {
  streams.output = device.multiply(up.apply(device, streams.input), *down);
}

}  // namespace stoker
