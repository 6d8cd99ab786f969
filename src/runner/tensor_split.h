#pragma once

#include <span>
#include <string>
#include <vector>

#include "blocks/splitter.h"
#include "device/collective.h"
#include "models/spec.h"
#include "step/step.h"

namespace stoker {

// A model as tensor parallelism runs it. Each rank has all layers, and a part of each block that can be
// split.
struct SplitModel {
  std::vector<ModelSpec> ranks;
  int exchanges = 0;      // Between the ranks, on a token's way through the model.
  std::string why_whole;  // Why the first block that should have been split was not. Empty if all were.
};

// The shares, one for each rank, add up to 1. Reads no weights. Throws UnsplittableModel.
SplitModel split_model(const ModelSpec& spec, std::span<const double> shares);

CollectiveLimits collective_limits(const ModelSpec& spec, const StepLimits& limits, int ranks);

}  // namespace stoker
