#include "blocks/draft_input.h"

namespace stoker {

void DraftInput::declare(Declarations& declarations) {
  declarations.add_all(embedding_norm, hidden_norm, from_embedding, from_hidden);
  declarations.add(hidden, from_hidden.inputs());
}

// The hidden states come first, because they may lie in `streams.input`.
void DraftInput::run(Device& device, const Batch& /*batch*/, Streams& streams) const {
  const Activations normalized = hidden.rows(streams.rows);
  device.normalize(
      {.addend = streams.output, .weight = hidden_norm.loaded, .epsilon = epsilon, .out = normalized});
  device.copy_rows({.from = project_embedding(device, streams), .to = streams.residual()});
  streams.output = device.multiply(normalized, *from_hidden);
}

PartialSums DraftInput::project_embedding(Device& device, Streams& streams) const {
  streams.input.rows = streams.rows.count;
  device.normalize({.residual = streams.residual(),
                    .weight = embedding_norm.loaded,
                    .epsilon = epsilon,
                    .out = streams.input});
  return device.multiply(streams.input, *from_embedding);
}

void StreamsDraftInput::declare(Declarations& declarations) {
  declarations.add_all(join.embedding_norm, join.hidden_norm, join.from_embedding, join.from_hidden);
  for (Scratch& rows : hidden) declarations.add(rows, join.from_hidden.inputs());
}

void StreamsDraftInput::keep_hidden(Device& device, const Streams& streams) const {
  for (int stream = 0; stream < streams.count(); ++stream) {
    device.normalize({.residual = streams.residual(stream),
                      .weight = join.hidden_norm.loaded + stream * join.from_hidden.inputs(),
                      .epsilon = join.epsilon,
                      .out = hidden[stream].rows(streams.rows)});
  }
}

void StreamsDraftInput::run(Device& device, const Batch& /*batch*/, Streams& streams) const {
  const PartialSums shared = join.project_embedding(device, streams);
  for (int stream = 0; stream < streams.count(); ++stream)
    device.copy_rows({.from = shared, .to = streams.residual(stream)});
  for (int stream = 0; stream < streams.count(); ++stream) {
    streams.output = device.multiply(hidden[stream].rows(streams.rows), *join.from_hidden);
    streams.add_output(device, stream);
  }
}

}  // namespace stoker
