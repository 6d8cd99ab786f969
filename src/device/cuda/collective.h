#pragma once

#include "device/cuda/runtime.h"

namespace stoker::cuda {

// As Device::connect. Unless it may use peer access, and finds that it works, all goes through pinned RAM.
Collectives connect_cards(std::span<const Queue> queues, const CollectiveLimits& limits,
                          bool may_use_peer_access);

}  // namespace stoker::cuda
