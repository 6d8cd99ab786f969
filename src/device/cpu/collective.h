#pragma once

#include "device/device.h"

namespace stoker::cpu {

// As Device::connect, for devices whose memory is the host's.
Collectives connect_in_memory(std::span<Device* const> devices, const CollectiveLimits& limits);

}  // namespace stoker::cpu
