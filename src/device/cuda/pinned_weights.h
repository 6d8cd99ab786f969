#pragma once

#include <span>
#include <vector>

#include "device/cuda/runtime.h"

// Weights that a card can copy from where they lie, with no help from the CPU. The driver pins memory for the
// whole process, so the record of it belongs to no one card.
namespace stoker::cuda {

// As Device::pin_weights.
Pin pin_weights(const Queue& queue, std::vector<std::span<const std::byte>> weights);

// Whether one copy can take all of these bytes.
bool is_pinned(std::span<const std::byte> bytes);

}  // namespace stoker::cuda
