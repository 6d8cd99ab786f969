#pragma once

#include "device/cuda/multiplier.h"

namespace stoker::cuda {

// Sorts tokens by expert, multiplies each expert's together, and leaves one part of the sums for each choice.
// A shared expert has the last part.
class ExpertMixer {
 public:
  static size_t workspace_bytes(const WorkLimits& limits);

  ExpertMixer(const Queue& queue, const WorkLimits& limits);

  PartialSums mix(const MixExpertsArgs& args, Multiplier& multiplier);

 private:
  PartialSums apply_shared(const MixExpertsArgs& args, Multiplier& multiplier) const;

  Queue queue_;
  Buffer workspace_;
};

}  // namespace stoker::cuda
