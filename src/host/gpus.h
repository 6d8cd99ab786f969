#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

namespace stoker {

struct Gpu {
  std::string name;
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
  bool is_unified = false;                 // It has no memory of its own, and both sizes are those of RAM.
  std::optional<double> bytes_per_second;  // The peak of its memory bus.
  std::optional<double> link_bytes_per_second;  // Likewise of its PCIe link, in each direction.
};

// Readings from NVIDIA's driver, which take none of a card's memory and are cheap enough to poll. It sees the
// cards that CUDA_VISIBLE_DEVICES leaves, and none where there is no driver. Numbers in that variable count
// cards in the order of the PCI bus, as CUDA does for equal cards. Of a card in MIG mode it sees the MIG
// devices, each with its own memory. Safe from any thread.
class GpuMonitor {
 public:
  GpuMonitor();
  ~GpuMonitor();

  std::vector<Gpu> read_cards() const;

  // What the processes of a group hold on all cards. Nothing if the driver names none of them, as happens in
  // containers with process ids of their own.
  std::optional<uint64_t> bytes_held_by(pid_t process_group) const;

 private:
  struct Driver;
  std::unique_ptr<const Driver> driver_;
};

}  // namespace stoker
