#pragma once

#include <memory>
#include <optional>
#include <string>

#include "device/device.h"

namespace stoker {

// Why no GPU can be used here (not built in, no driver, no card), or nothing if one can.
std::optional<std::string> why_no_cuda();

// Throws Error with that reason.
std::unique_ptr<Device> make_cuda_device(int ordinal = 0);

// For a card that need not be here. Throws Error in a build without CUDA.
const DeviceSizes& cuda_sizes();

}  // namespace stoker
