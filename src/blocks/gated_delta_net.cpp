#include "blocks/gated_delta_net.h"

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
  if (streams.rows.count > 0) streams.output = device.multiply(mixed.rows(streams.rows), *output);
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

}  // namespace stoker
