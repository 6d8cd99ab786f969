#pragma once

#include "device/cuda/kernels/weights.h"

namespace stoker::cuda {

// Sorts tokens by expert, multiplies each expert's together, and leaves one part of the sums for each choice.
class ExpertMixer {
 public:
  static size_t workspace_bytes(const WorkLimits& limits);

  ExpertMixer(const Queue& queue, const WorkLimits& limits);

  PartialSums mix(const MixExpertsArgs& args);

 private:
  Queue queue_;
  Buffer workspace_;
};

}  // namespace stoker::cuda
