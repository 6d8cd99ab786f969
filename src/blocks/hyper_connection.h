#pragma once

#include "blocks/block.h"

namespace stoker {

// Stands where other models have a norm. It adds `output` to several residual streams, mixes those into
// `input`, and decides how much each gets of the next `output`. MixStreamsArgs gives the mathematics.
struct HyperConnection {
  VectorWeight norm;
  MatrixWeight down;  // Followed by a row for each stream, except in the last of a model.
  MatrixWeight up;
  float epsilon = 0;

  Scratch normalized, low_rank;

  // Like FinalNorm, the last takes only the rows that the step returns.
  bool is_last() const { return down.outputs() == up.inputs(); }

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

}  // namespace stoker
