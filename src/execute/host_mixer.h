#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/arena.h"
#include "device/device.h"

namespace stoker {

// Lets the CPU compute the experts that a device lacks, where they lie in RAM, while the device computes its
// own. Only the tokens' activations cross the bus.
class HostMixer {
 public:
  static size_t device_bytes(int rows, const ExpertLimits& limits);

  HostMixer(Device& device, int rows, const ExpertLimits& limits, int threads);

  ExpertWeights find(const StoredExpert& expert);

  // Queues the copy of the input and the choices. Call it before the device's own part, and then `receive`.
  void request(const MixExpertsArgs& args);
  std::span<const ExpertChoice> receive(const MixExpertsArgs& args);

  // Returns the sums in the device's memory, where they are valid until the next call.
  Sums mix(const MixExpertsArgs& args, std::span<const ExpertWeights> in_ram);

 private:
  struct Staging {
    Staging(Arena& arena, size_t rows, const ExpertLimits& limits);

    std::byte* input;
    ExpertChoice* choices;
    float* sums;
  };

  Device& device_;
  std::unique_ptr<Device> cpu_;
  std::unique_ptr<Fence> received_;
  Buffer staging_memory_;
  Staging staging_;
  Buffer device_sums_;
  std::vector<float> input_;
};

}  // namespace stoker
