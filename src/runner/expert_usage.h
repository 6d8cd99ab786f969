#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/operations.h"

namespace stoker {

// How often one layer's experts have been chosen of late, and so which deserve a place on the device.
class ExpertUsage {
 public:
  struct Swap {
    int leaving;
    int arriving;
    float gain;  // In recent uses.
  };

  explicit ExpertUsage(size_t experts) : uses_(experts) {}

  void count(std::span<const ExpertChoice> choices, float weight = 1);

  // Those that should pay for their copy, the best first. Also lets the counts fade.
  std::vector<Swap> review(std::span<const ExpertWeights> on_device);

 private:
  std::vector<float> uses_;
};

}  // namespace stoker
