#pragma once

#include <memory>
#include <span>

#include "device/cuda/runtime.h"

namespace stoker::cuda {

// `compute` is the device's own queue, on the current GPU.
std::unique_ptr<CopyQueue> make_copy_queue(const Queue& compute, std::span<const PageRegion> regions);

Pin pin_host_memory(const Queue& queue, std::span<std::byte> memory);

}  // namespace stoker::cuda
