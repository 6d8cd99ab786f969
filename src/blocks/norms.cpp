#include "blocks/norms.h"

#include <utility>

namespace stoker {

void PreNorm::run(Device& device, const Batch& /*batch*/, Streams& streams) const {
  streams.input.rows = streams.rows.count;
  device.normalize({.residual = streams.residual(),
                    .addend = std::exchange(streams.output, {}),
                    .weight = weight.loaded,
                    .epsilon = epsilon,
                    .out = streams.input,
                    .epilogue = std::exchange(streams.epilogue, {})});
}

void PostNorm::run(Device& /*device*/, const Batch& /*batch*/, Streams& streams) const {
  streams.epilogue.norm = weight.loaded;
  streams.epilogue.epsilon = epsilon;
  streams.epilogue.scale = layer_scale.loaded;
}

void EmbeddingNorm::run(Device& device, const Batch& batch, Streams& streams) const {
  norm.run(device, batch, streams);
  device.copy_rows({.from = sums_of(streams.input, device), .to = streams.residual()});
}

void FinalNorm::run(Device& device, const Batch& batch, Streams& streams) const {
  // A model whose last layer has no state still carries every row, and partial sums cannot be cut.
  if (streams.rows != batch.output_rows) streams.add_output(device);
  streams.rows = batch.output_rows;
  if (batch.outputs == 0) return;
  streams.input.rows = batch.outputs;
  device.normalize({.residual = streams.residual(),
                    .addend = std::exchange(streams.output, {}),
                    .weight = weight.loaded,
                    .epsilon = epsilon,
                    .picked_rows = batch.picked_rows,
                    .out = streams.input,
                    .epilogue = std::exchange(streams.epilogue, {})});
}

}  // namespace stoker
