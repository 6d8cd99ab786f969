#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "device/device.h"
#include "runner/declared_shard.h"
#include "runner/experts.h"

namespace stoker {

// Loads the weights that a shard's blocks declare, owns them, and points the blocks to them.
class ShardWeights {
 public:
  // Experts included. Reads no weights.
  static size_t bytes(const DeclaredShard& shard, const DeviceSizes& device);
  static size_t bytes(const DeclaredShard::Part& part, const DeclaredShard& shard, const DeviceSizes& device);

  // The experts are null for a dense model, and the collective unless blocks are split. All three must
  // outlive this. Loads nothing yet.
  ShardWeights(const DeclaredShard& shard, Experts* experts, Collective* collective);

  // Each part once, and the input before the output. With a second stream of the device as `loader`, and no
  // absent experts, this may run on another thread beside steps that do not use the part.
  void load(const DeclaredShard::Part& part, Device& loader);

 private:
  struct PartMemory {
    std::vector<std::unique_ptr<Matrix>> matrices;
    Buffer vectors;
    Buffer staging;  // For an embedding in RAM.
    std::unique_ptr<LoadedExperts> experts;
  };

  const DeclaredShard& shard_;
  Experts* experts_;
  Collective* collective_;
  std::vector<PartMemory> parts_;
};

}  // namespace stoker
