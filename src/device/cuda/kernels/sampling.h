#pragma once

#include "device/cuda/runtime.h"

namespace stoker::cuda {

// `scores` is scratch of [rows, vocab].
void sample(const Queue& queue, const SampleArgs& args, float* scores);

}  // namespace stoker::cuda
