#include "blocks/per_layer_embedding.h"

namespace stoker {
namespace {

// With no norm on the way.
Activations residual_as_input(Device& device, Streams& streams) {
  streams.add_output(device);
  streams.input.rows = streams.rows.count;
  device.add_bias(
      {.sums = sums_of(streams.residual()), .nonlinearity = Nonlinearity::kNone, .out = streams.input});
  return streams.input;
}

}  // namespace

void PerLayerInputs::declare(Declarations& declarations) {
  declarations.add(table, Declarations::MatrixUse::kLookup);
  declarations.add_all(projection, norm);
  declarations.add(inputs, projection.outputs(), sizeof(float));
  inputs.is_lasting = true;
}

void PerLayerInputs::run(Device& device, const Batch& batch, Streams& streams) const {
  const View<float> all = inputs.view<float>(batch.rows);
  device.embed({.table = table.loaded,
                .tokens = batch.tokens,
                .token_table = batch.token_table,
                .residual = all,
                .scale = table_scale});
  PartialSums projected = device.multiply(residual_as_input(device, streams), *projection);
  // The norm takes each layer's share as a row of its own.
  projected.columns = static_cast<int>(norm.size());
  projected.rows *= all.columns / projected.columns;
  device.normalize({.residual = {all.data, projected.rows, projected.columns},
                    .addend = projected,
                    .out = {nullptr, projected.rows, projected.columns},
                    .epilogue = {.norm = norm.loaded, .epsilon = epsilon}});
  streams.per_layer_inputs = inputs.view<const float>(batch.rows);
}

void PerLayerGate::declare(Declarations& declarations) {
  declarations.add_all(gate, down);
  declarations.add(hidden, down.inputs());
}

void PerLayerGate::run(Device& device, const Batch& /*batch*/, Streams& streams) const {
  const View<const float> all = streams.per_layer_inputs;
  const Activations out = hidden.rows({0, streams.rows.count});
  device.gate({.gate_and_up = device.multiply(residual_as_input(device, streams), *gate),
               .out = out,
               .activation = Activation::kGeluTanh,
               .up = {all.row(streams.rows.first) + layer * out.columns, out.rows, all.columns}});
  streams.output = device.multiply(out, *down);
}

}  // namespace stoker
