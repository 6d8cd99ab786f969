#pragma once

#include "blocks/block.h"

namespace stoker {

// Linear attention with a state of fixed size. GatedDeltaRuleArgs gives the mathematics.
struct GatedDeltaNet {
  RecurrentState state;
  MatrixWeight input;  // Queries, keys, values, gates, betas and dts.
  MatrixWeight output;
  VectorWeight convolution;  // kConvolutionTaps numbers for each query, key and value.
  VectorWeight dt_bias;
  VectorWeight decay_rates;  // Negative.
  VectorWeight norm;
  float epsilon = 0;
  bool has_sigmoid_gate = false;

  Scratch mixed;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
  void split(Splitter& splitter);

 private:
  void apply_rule(Device& device, PartialSums projected, const Batch::Tiling& tiling, Activations out) const;
};

}  // namespace stoker
