#pragma once

#include "device/cuda/runtime.h"
#include "device/stream_operations.h"

// What follows the projection of n-gram embeddings.
namespace stoker::cuda {

void gate_ngrams(const Queue& queue, const GateNgramsArgs& args);
void convolve(const Queue& queue, const ConvolveArgs& args);

}  // namespace stoker::cuda
