#pragma once

#include <span>

#include "device/device.h"

// Where experts lie that stay in RAM. Both functions use all cores.
namespace stoker::cpu {

// Maps the experts' pages of the file now, so that no token waits for them. The system may still drop them.
void fault_in(std::span<StoredExpert* const> experts);

// Copies the experts into memory of the process's own, in huge pages where the system allows, and points them
// there. They are valid while the result lives. Throws Error, and then leaves them as they were.
[[nodiscard]] Buffer read_into_ram(std::span<StoredExpert* const> experts, bool locks);

}  // namespace stoker::cpu
