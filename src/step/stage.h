#pragma once

#include <limits>

namespace stoker {

// A progressive start serves in stages. The first lacks a run of layers, the second that run's later half.
constexpr int kWholeStage = 3;
constexpr int kAllLayers = std::numeric_limits<int>::max();

struct Stage {
  int number = kWholeStage;
  int exact_layers = kAllLayers;  // Those before the first missing one, whose state is the whole model's.

  bool is_whole() const { return number == kWholeStage; }
};

}  // namespace stoker
