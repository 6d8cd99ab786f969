#pragma once

#include <optional>

namespace stoker {

// What the user has said about images. In a plan, the same with the device and the most tokens settled.
struct VisionOptions {
  enum class Place { kAuto, kGpu, kCpu };

  int most_images = 256;  // In one request. With 0, the encoder is not loaded.
  Place place = Place::kAuto;
  std::optional<int> least_tokens;  // Of one image, in place of the model's own bounds.
  std::optional<int> most_tokens;
  bool is_required = false;  // It is loaded even at the cost of the language model's speed or context.
};

}  // namespace stoker
