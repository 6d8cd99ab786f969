#pragma once

#include "device/cuda/runtime.h"

// The operations of a vision encoder. All widths are multiples of 8.
namespace stoker::cuda {

void extract_patches(const Queue& queue, const ExtractPatchesArgs& args);
void resample_positions(const Queue& queue, const ResamplePositionsArgs& args);
void rotate_patches(const Queue& queue, const RotatePatchesArgs& args);

}  // namespace stoker::cuda
