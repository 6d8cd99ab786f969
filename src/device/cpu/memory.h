#pragma once

#include <cstddef>

#include "device/device.h"

namespace stoker::cpu {

// Zeroed pages that take up RAM only once they are touched, and are huge where the system allows.
// Throws Error.
Buffer map_memory(size_t bytes);

}  // namespace stoker::cpu
