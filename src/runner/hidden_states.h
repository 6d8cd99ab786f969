#pragma once

#include <vector>

#include "device/device.h"
#include "step/step.h"

namespace stoker {

// Brings the hidden states that a step's chunks want to the host.
class HiddenStates {
 public:
  HiddenStates() = default;

  // `rows` are all that the step returns: the sampled ones, then those meant here, then any padding.
  HiddenStates(const Step& step, Activations rows);

  bool is_empty() const { return wanted_rows_ == 0; }
  size_t row_bytes(const Device& device) const {
    return stored_bytes(device.activation_type(), rows_.columns);
  }

  void queue_download(Device& device, std::byte* staging) const;

  // As StepResult::hidden, once the download has ended.
  std::vector<std::vector<float>> read(const Device& device, const std::byte* staging) const;

 private:
  struct Wish {
    Want want;
    int rows;
  };

  Activations rows_;
  int sampled_rows_ = 0;
  int wanted_rows_ = 0;
  std::vector<Wish> wishes_;
};

}  // namespace stoker
