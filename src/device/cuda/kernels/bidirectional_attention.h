#pragma once

#include "device/cuda/cuda.h"
#include "device/cuda/runtime.h"

namespace stoker::cuda {

// For heads of a multiple of 8 dimensions, up to kCudaMostEncoderHeadDim.
void attend_bidirectional(const Queue& queue, const AttendBidirectionalArgs& args);

}  // namespace stoker::cuda
