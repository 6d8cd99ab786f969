#pragma once

#include "device/cuda/runtime.h"

// Versions of two operations for a few rows. Their time is not work but waiting: for L2, once for each turn
// of loads, and for the port of a single multiprocessor. So they spread a row widely and ask for all of it at
// once. Each returns false, and does nothing, if it does not suit its arguments or the card. A
// batch-invariant queue gets these for many rows too, where the other kernels would give other bits.
namespace stoker::cuda {

bool normalize_few_rows(const Queue& queue, const NormalizeArgs& args);
bool gate_few_rows(const Queue& queue, const GateArgs& args);

}  // namespace stoker::cuda
