#include "blocks/gated_delta_net.h"

#include "blocks/splitter.h"

namespace stoker {

void GatedDeltaNet::declare(Declarations& declarations) {
  declarations.add_all(state, input, output, convolution, dt_bias, decay_rates, norm);
  declarations.add(mixed, output.inputs());
}

void GatedDeltaNet::run(Device& device, const Batch& batch, Streams& streams) const {
  // The outputs of accepted rows were used a step ago. Only the state still lacks them.
  if (batch.folding.sequence_count > 0) apply_rule(device, sums_of(state.log), batch.folding, {});
  const PartialSums projected = device.multiply(streams.input, *input);
  if (const auto [moves, count] = batch.to_log; count > 0) {
    device.copy_rows({.from = projected, .to = state.log, .moves = moves, .move_count = count});
  }
  apply_rule(device, projected, batch.tiling, mixed.rows({0, projected.rows}));
  streams.rows = streams.wanted;
  if (streams.rows.count > 0) streams.output = output.multiply(device, mixed.rows(streams.rows));
}

void GatedDeltaNet::apply_rule(Device& device, PartialSums projected, const Batch::Tiling& tiling,
                               Activations out) const {
  device.gated_delta_rule({.projected = projected,
                           .shape = state.shape,
                           .convolution = convolution.loaded,
                           .dt_bias = dt_bias.loaded,
                           .decay_rates = decay_rates.loaded,
                           .norm = norm.loaded,
                           .epsilon = epsilon,
                           .states = state.states,
                           .sequences = tiling.sequences,
                           .tiles = tiling.tiles,
                           .sequence_count = tiling.sequence_count,
                           .tile_count = tiling.tile_count,
                           .decode_rows = tiling.decode_rows,
                           .most_rows = tiling.most_rows,
                           .out = out,
                           .has_sigmoid_gate = has_sigmoid_gate});
}

// Each rank takes some key heads, with the value heads that share them.
void GatedDeltaNet::split(Splitter& splitter) {
  DeltaNetShape& shape = state.shape;
  const int group = shape.value_heads / shape.key_heads;
  // Tiled value heads pass through the key heads several times.
  const int passes = shape.order == HeadOrder::kTiled ? group : 1;
  const int per_pass = group / passes;
  const IndexRange own = splitter.share(
      shape.key_heads, Splitter::column_unit(output, per_pass * shape.value_dim), "DeltaNet heads");
  const auto with_value_heads = [&](Selection selection, int size) {
    for (int pass = 0; pass < passes; ++pass) selection.then(shape.key_heads, per_pass * size, own);
    return selection;
  };
  const Selection convolved = with_value_heads(
      Selection().then(shape.key_heads, shape.key_dim, own).then(shape.key_heads, shape.key_dim, own),
      shape.value_dim);
  Selection projected = convolved;
  for (const int size : {shape.value_dim, 1, 1}) projected = with_value_heads(projected, size);
  splitter.cut_outputs(input, projected);
  splitter.cut_inputs(output, with_value_heads({}, shape.value_dim));
  splitter.cut(convolution, convolved);
  splitter.cut(dt_bias, with_value_heads({}, 1));
  splitter.cut(decay_rates, with_value_heads({}, 1));
  splitter.keep(norm);
  shape.key_heads = own.count;
  shape.value_heads = own.count * group;
}

}  // namespace stoker
