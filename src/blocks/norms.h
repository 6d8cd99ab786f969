#pragma once

#include "blocks/block.h"

namespace stoker {

// residual += output; input = rms_norm(residual) * weight
struct PreNorm {
  VectorWeight weight;
  float epsilon = 0;

  void declare(Declarations& declarations) { declarations.add(weight); }
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

// output = rms_norm(output) * weight, between a mixer or an MLP and the residual. It only leaves word for the
// next norm, which does both in one kernel.
struct PostNorm {
  VectorWeight weight;
  float epsilon = 0;
  VectorWeight layer_scale;  // Optional: one number, which multiplies the residual once the output is in it.

  void declare(Declarations& declarations) { declarations.add_all(weight, layer_scale); }
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

// residual = rms_norm(residual) * weight
struct EmbeddingNorm {
  PreNorm norm;

  void declare(Declarations& declarations) { norm.declare(declarations); }
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

// Like PreNorm, for only the rows that the step returns, in their order. These are the model's hidden states.
struct FinalNorm {
  VectorWeight weight;
  float epsilon = 0;

  void declare(Declarations& declarations) { declarations.add(weight); }
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

}  // namespace stoker
