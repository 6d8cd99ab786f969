#pragma once

#include <optional>

#include "blocks/block.h"
#include "blocks/mlp.h"

namespace stoker {

// A mixture of experts: the sum over the likeliest by softmax(router(x)), each weighed by its probability.
struct Moe {
  MatrixWeight router;
  RoutedExperts experts;
  bool normalizes = false;    // Scales the chosen probabilities to a sum of 1.
  std::optional<Mlp> shared;  // An expert that every token uses.

  Scratch choices;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
  void split(Splitter& splitter);
};

}  // namespace stoker
