#pragma once

#include "model/source.h"
#include "model/spec.h"

namespace stoker {

struct Positions {
  RopeSpec rope;
  int context_length = 0;  // As the scaling extends it.
};

// RoPE over whole heads: plain, or with linear, Llama 3 or YaRN scaling. Throws Error for any other kind.
Positions read_positions(ModelSource& source, int head_dim, RopePairing pairing, double default_theta);

}  // namespace stoker
