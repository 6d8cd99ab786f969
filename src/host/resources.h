#pragma once

#include <cstdint>
#include <filesystem>

// What this process may use of the machine. `root` is where /proc and /sys are found.
namespace stoker {

// Threads that can compute at once: the physical cores in the affinity mask, or the cgroup's CPU quota if
// that is less. At least 1.
int usable_threads(const std::filesystem::path& root = "/");

// In bytes. Each is the smaller of what the host has and what the cgroup allows.
struct Ram {
  uint64_t total;
  uint64_t available;   // Without swapping. File cache that can be dropped counts as available.
  uint64_t host_total;  // Whatever the cgroup allows.
  uint64_t own_shared;  // What this process has mapped of files on a RAM disk, which can never be dropped.
};

Ram read_ram(const std::filesystem::path& root = "/");

}  // namespace stoker
