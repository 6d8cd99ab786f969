// Linked into the whole program in place of the CUDA device: a card that works until SIGUSR1 arrives.

#include <csignal>
#include <optional>
#include <string>

#include "engine/deferred_device.h"

namespace stoker {

std::unique_ptr<Device> make_failing_device(int ordinal) asm("__wrap__ZN6stoker16make_cuda_deviceEi");
std::optional<std::string> no_obstacle(int ordinal) asm("__wrap__ZN6stoker11why_no_cudaB5cxx11Ei");

std::optional<std::string> no_obstacle(int /*ordinal*/) { return std::nullopt; }

std::unique_ptr<Device> make_failing_device(int /*ordinal*/) {
  static DeviceProbe probe;
  std::signal(SIGUSR1, [](int) { probe.broken = true; });
  return std::make_unique<DeferredDevice>(probe);
}

}  // namespace stoker
