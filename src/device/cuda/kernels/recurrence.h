#pragma once

#include <cstddef>

#include "device/cuda/runtime.h"
#include "device/cuda/workspace_sizes.h"

// Gated DeltaNet. A head's matrix is stored as [value_dim, key_dim].
namespace stoker::cuda {

constexpr int kMaxRecurrentDim = 128;  // Smaller heads are padded to it. They are multiples of 8.

// The sequences of one row, each in one pass over its state.
void delta_rule_decode(const Queue& queue, const GatedDeltaRuleArgs& args);

// All sequences, a row at a time. For a few rows each, that is quicker than the two others together.
void delta_rule_by_rows(const Queue& queue, const GatedDeltaRuleArgs& args);

// The sequences of several rows, a tile at a time on the tensor cores.
void delta_rule_prefill(const Queue& queue, const GatedDeltaRuleArgs& args, std::byte* workspace);

// The same sequences, a row at a time. That is slower, but gives the bits of the first two.
void delta_rule_scan(const Queue& queue, const GatedDeltaRuleArgs& args, std::byte* workspace);

}  // namespace stoker::cuda
