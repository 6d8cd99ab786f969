#pragma once

#include <cuda_runtime_api.h>

namespace stoker::cuda {

struct KernelSupport {
  cudaError_t status;  // An error where the build has no code for the current card.
  bool overlaps_launches;
  bool is_hopper;
};

// What the code that was built for the current card can do, which may be less than the card can.
KernelSupport kernel_support();

}  // namespace stoker::cuda
