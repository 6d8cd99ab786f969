#include "blocks/moe.h"

#include "blocks/splitter.h"

namespace stoker {

void Moe::declare(Declarations& declarations) {
  declarations.add_all(router, experts, router_bias, expert_scales);
  if (shared) shared->declare(declarations);
  declarations.add(choices, experts.used, sizeof(ExpertChoice));
}

void Moe::run(Device& device, const Batch& batch, Streams& streams) const {
  route(device, streams.input);
  mix(batch, streams);
}

// The shared expert is too small to cut, and must enter the sum only once.
void Moe::split(Splitter& splitter) {
  splitter.share_out(experts);
  splitter.keep(router, router_bias, expert_scales, experts.gate_bias, experts.up_bias, experts.down_bias);
  if (splitter.rank() > 0) shared.reset();
  if (shared) splitter.keep(shared->gate_and_up, shared->down, shared->scale);
}

void Moe::route(Device& device, Activations input) const {
  device.route({.scores = device.multiply(input, *router),
                .normalizes = normalizes,
                .choices = choices.view<ExpertChoice>(input.rows),
                .bias = router_bias.loaded,
                .scales = expert_scales.loaded});
}

void Moe::mix(const Batch& batch, Streams& streams) const {
  const int rows = streams.input.rows;
  std::optional<SharedExpert> loaded_shared;
  if (shared) {
    loaded_shared = {&*shared->gate_and_up, &*shared->down, shared->scale.loaded,
                     shared->hidden.rows({0, rows}), shared->activation};
  }
  experts.loaded->mix(choices.view<const ExpertChoice>(rows), loaded_shared, batch, streams);
}

void MlpBesideMoe::declare(Declarations& declarations) {
  mlp.declare(declarations);
  moe.declare(declarations);
  declarations.add_all(mlp_norm, router_norm, expert_norm, moe_norm);
  declarations.add(halves, 2 * mlp.down.outputs());
}

void MlpBesideMoe::run(Device& device, const Batch& batch, Streams& streams) const {
  STOKER_CHECK(!moe.shared);
  // The two halves follow each other, as the parts of a sum do.
  const int rows = streams.input.rows;
  const Activations first{halves.data, rows, streams.input.columns};
  const Activations second{halves.data + rows * (halves.row_bytes / 2), rows, streams.input.columns};
  const auto normalize_output = [&](const VectorWeight& weight, Activations out) {
    device.normalize({.addend = streams.output, .weight = weight.loaded, .epsilon = epsilon, .out = out});
  };
  const auto normalize_residual = [&](const VectorWeight& weight) {
    device.normalize(
        {.residual = streams.residual(), .weight = weight.loaded, .epsilon = epsilon, .out = streams.input});
  };
  mlp.run(device, batch, streams);
  normalize_output(mlp_norm, first);
  normalize_residual(router_norm);
  moe.route(device, streams.input);
  normalize_residual(expert_norm);
  moe.mix(batch, streams);
  normalize_output(moe_norm, second);
  streams.output = sums_of(first, device);
  streams.output.parts = 2;
}

void MlpBesideMoe::split(Splitter& splitter) {
  mlp.split(splitter);
  moe.split(splitter);
  splitter.keep(mlp_norm, router_norm, expert_norm, moe_norm);
}

}  // namespace stoker
