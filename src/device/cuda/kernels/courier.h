#pragma once

#include <memory>

#include "device/cuda/runtime.h"

namespace stoker::cuda {

// Its kernels read and write pinned memory themselves, and each side watches a counter there.
std::unique_ptr<Courier> make_courier(const Queue& queue);

}  // namespace stoker::cuda
