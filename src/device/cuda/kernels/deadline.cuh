#pragma once

#include <chrono>
#include <cstdint>

namespace stoker::cuda {

// Spins until a condition on memory that the host or another card writes is met. A kernel that has waited for
// `Seconds` fails the device, which frees the card for others.
template <int Seconds, typename Condition>
__device__ void spin_without_fence(Condition is_met) {
  const auto nanoseconds = [] {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  };
  const uint64_t deadline = nanoseconds() + uint64_t{Seconds} * std::nano::den;
  while (!is_met()) {
    if (nanoseconds() > deadline) __trap();
  }
}

// The same, after which this thread sees all that was written before the condition.
template <int Seconds, typename Condition>
__device__ void spin_until(Condition is_met) {
  spin_without_fence<Seconds>(is_met);
  __threadfence_system();
}

}  // namespace stoker::cuda
