#pragma once

#include <cstddef>

#include "device/cpu/kernels.h"
#include "device/cpu/thread_pool.h"
#include "device/device.h"

namespace stoker::cpu {

// Device::mix_experts over weights in the file's layout, in two loops over all threads: one through the rows
// of every chosen expert's gate and up, and one through the outputs. A token's experts are added in the order
// of their numbers.
class ExpertMixer {
 public:
  // Reads only `tokens` and `experts`.
  static size_t bytes(const WorkLimits& limits);
  ExpertMixer(const WorkLimits& limits, const Kernels& kernels, ThreadPool& pool);

  View<float> mix(const MixExpertsArgs& args);  // Without the shared expert.

 private:
  class Pass;

  int most_tokens_;
  ExpertLimits limits_;
  Kernels kernels_;
  ThreadPool& pool_;
  Buffer workspace_;
};

}  // namespace stoker::cpu
