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

  // Operations of the device, to go before and after its own part. `fetch` returns the sum of the CPU's part
  // and of `own`, if that has data. It is valid until the next call.
  void send(const MixExpertsArgs& args);
  PartialSums fetch(int rows, PartialSums own);

  // The host's part: both of these for each `send`, in their order, once it has been queued.
  // `receive` returns the choices of the first `rows` rows. Other rows are padding, and get whatever sums
  // there were.
  std::span<const ExpertChoice> receive(int rows, int used);
  void reply(MixExpertsArgs in_ram);  // It points to host memory, and lacks the input and the choices.

 private:
  struct Staging {
    Staging(Arena& arena, size_t rows, const ExpertLimits& limits);

    std::byte* input;
    ExpertChoice* choices;
    float* sums;
  };

  Device& device_;
  DType input_type_;
  int width_;
  std::unique_ptr<Device> cpu_;
  std::unique_ptr<Mailbox> mailbox_;
  Buffer staging_memory_;
  Staging staging_;
  Buffer device_sums_;
  std::vector<float> input_;
  std::vector<ExpertChoice> choices_;
};

}  // namespace stoker
