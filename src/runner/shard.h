#pragma once

#include <vector>

#include "base/index_range.h"

namespace stoker {

using LayerRange = IndexRange;

// The part of a model that one device runs: at least one layer, with its state. The embedding goes with the
// model's first layer, and the output matrix and sampling go with its last.
struct Shard {
  LayerRange layers;
  // For each layer of the whole model, how many of its experts stay in RAM. Empty if none do.
  std::vector<int> absent_experts;
  // Whether experts that are much used take the places of others.
  bool swaps_experts = false;
  // For each layer of the whole model, whether its MLP stays in RAM. Empty if none does. If one of the
  // shard's does, so does its embedding, unless that is the output matrix too.
  std::vector<bool> ram_mlps;
  // How fast the CPU computes weights in RAM, over how fast the bus carries them to the device. It is 1 for
  // 16 cores beside PCIe 5.0 x16.
  double cpu_to_bus = 1;
};

}  // namespace stoker
