#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "models/vision/vision_spec.h"
#include "runner/declared_shard.h"
#include "runner/shard_memory.h"
#include "runner/shard_weights.h"
#include "runner/start_options.h"

namespace stoker {

// Runs a vision encoder on a device that it has to itself, one view of an image at a time.
class VisionRunner {
 public:
  // What the constructor allocates, for the images that `processor` lays out. They read no weights.
  static size_t weight_bytes(const VisionSpec& vision, const DeviceSizes& device);
  static size_t working_bytes(const VisionSpec& vision, const ImageProcessor& processor,
                              const DeviceSizes& device);

  // Loads the weights. The spec must outlive this.
  VisionRunner(const VisionSpec& vision, const ImageProcessor& processor, std::unique_ptr<Device> device,
               const StartOptions& start);

  const Device& device() const { return *device_; }

  // Writes a row for each of the view's tokens, and returns true. After each layer has ended it asks
  // `goes_on`, which may wait, or give the view up.
  bool encode(const RgbImage& view, std::span<float> rows, const std::function<bool()>& goes_on);

 private:
  std::unique_ptr<Device> device_;  // First, so that it outlives its memory.
  ImageProcessor processor_;
  DeclaredShard tower_;
  ShardMemory memory_;
  ShardWeights weights_;
  Buffer pixels_;
  Buffer sequence_;
  std::unique_ptr<Fence> fence_;
};

}  // namespace stoker
