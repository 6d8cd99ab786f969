#include "blocks/moe.h"

#include "blocks/splitter.h"

namespace stoker {

void Moe::declare(Declarations& declarations) {
  declarations.add_all(router, experts);
  if (shared) shared->declare(declarations);
  declarations.add(choices, experts.used, sizeof(ExpertChoice));
}

void Moe::run(Device& device, const Batch& batch, Streams& streams) const {
  const Activations shared_hidden = shared ? shared->expand(device, streams.input) : Activations{};
  const int rows = streams.input.rows;
  device.route({.scores = device.multiply(streams.input, *router),
                .normalizes = normalizes,
                .choices = choices.view<ExpertChoice>(rows)});
  experts.loaded->mix(choices.view<const ExpertChoice>(rows), batch, streams);
  if (!shared) return;
  streams.add_output(device);  // The next product overwrites it.
  streams.output = device.multiply(shared_hidden, *shared->down);
}

// The shared expert is small. To compute it on every rank costs less than another sum would.
void Moe::split(Splitter& splitter) {
  splitter.share_out(experts);
  splitter.keep(router);
  if (shared) splitter.keep(shared->gate_and_up, shared->down, shared->scale);
}

}  // namespace stoker
