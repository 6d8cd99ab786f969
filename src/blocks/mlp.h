#pragma once

#include "blocks/block.h"

namespace stoker {

// down(activation(gate(x)) * up(x))
struct Mlp {
  MatrixWeight gate_and_up;
  MatrixWeight down;
  Activation activation = Activation::kSilu;
  VectorWeight scale;  // Optional. The output is then multiplied by sigmoid(scale . x).

  Scratch hidden;

  void declare(Declarations& declarations) {
    declarations.add_all(gate_and_up, down, scale);
    declarations.add(hidden, down.inputs());
  }

  void run(Device& device, const Batch& /*batch*/, Streams& streams) const {
    const Activations x = streams.input;
    const Activations out = hidden.rows({0, x.rows});
    device.gate({.gate_and_up = device.multiply(x, *gate_and_up),
                 .out = out,
                 .scale = scale.loaded,
                 .input = x,
                 .activation = activation});
    streams.output = down.multiply(device, out);
  }

  void split(Splitter& splitter);
};

}  // namespace stoker
