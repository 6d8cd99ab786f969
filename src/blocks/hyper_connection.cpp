#include "blocks/hyper_connection.h"

#include "device/stream_operations.h"

namespace stoker {

void HyperConnection::declare(Declarations& declarations) {
  declarations.add_all(norm, down, up);
  declarations.add(normalized, down.inputs());
  declarations.add(low_rank, up.inputs());
}

void HyperConnection::run(Device& device, const Batch& batch, Streams& streams) const {
  if (is_last()) {
    streams.add_output(device);
    streams.rows = batch.output_rows;
  }
  const IndexRange rows{0, is_last() ? batch.outputs : streams.rows.count};
  if (rows.count == 0) return;
  streams.input.rows = rows.count;
  device.mix_streams({.pending = streams.take_injected_output(),
                      .norm = norm.loaded,
                      .epsilon = epsilon,
                      .down = down.loaded,
                      .up = up.loaded,
                      .picked_rows = is_last() ? batch.picked_rows : nullptr,
                      .normalized = normalized.rows(rows),
                      .low_rank = low_rank.rows(rows),
                      .out = streams.input});
  streams.is_injected = !is_last();
}

}  // namespace stoker
