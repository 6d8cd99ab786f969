#pragma once

#include <optional>

#include "blocks/block.h"
#include "blocks/mlp.h"

namespace stoker {

// A mixture of experts: the sum over the likeliest by softmax(router(x)), each weighed by its probability.
struct Moe {
  MatrixWeight router;
  RoutedExperts experts;
  bool normalizes = false;     // Scales the chosen probabilities to a sum of 1.
  std::optional<Mlp> shared;   // An expert that every token uses.
  VectorWeight router_bias;    // Optional.
  VectorWeight expert_scales;  // Optional; each multiplies its expert's output.

  Scratch choices;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
  void split(Splitter& splitter);

  // The two halves of `run`. With a shared expert, the input must not change between them.
  void route(Device& device, Activations input) const;
  void mix(const Batch& batch, Streams& streams) const;
};

// Gemma 4's experts, which run beside an MLP. With x as the residual, and norm(x) = rms_norm(x) * weight:
//   output = mlp_norm(mlp(input)) + moe_norm(moe(expert_norm(x), routed by router_norm(x)))
struct MlpBesideMoe {
  Mlp mlp;
  Moe moe;
  VectorWeight mlp_norm, router_norm, expert_norm, moe_norm;
  float epsilon = 0;

  Scratch halves;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
  void split(Splitter& splitter);
};

}  // namespace stoker
