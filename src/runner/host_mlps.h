#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "base/arena.h"
#include "device/device.h"
#include "runner/declared_shard.h"

namespace stoker {

// Runs the MLPs that a shard leaves in RAM. For a few tokens the CPU computes them there, from a copy in its
// own layout, and only the activations cross the bus. For many, their weights are streamed from the file to
// the device.
class HostMlps {
 public:
  static size_t working_bytes(const DeclaredShard& shard, const DeviceSizes& device);

  // What the CPU's workspace is reserved for.
  static WorkLimits host_limits(const DeclaredShard& shard);

  HostMlps(const DeclaredShard& shard, Device& device, std::unique_ptr<Device> cpu);

  // Those of one of the shard's parts, in the order in which they run.
  void load(const DeclaredShard::Part& part);

  bool can_capture(int rows) const { return rows <= limits_.tokens; }

  // In place of the block's own `run`. False, with nothing done, if the block is not one of these.
  bool run(const Block& block, const Batch& batch, Streams& streams);

  // A replayed graph waits for the CPU in each of them. `rows` leaves out the padding.
  void serve_replay(int rows);

 private:
  struct HostMlp {
    const Block* on_device;
    const Declarations* declared;  // By `on_device`.
    DeclaredLayer on_cpu;
    std::vector<std::unique_ptr<Matrix>> cpu_matrices;
    std::vector<std::unique_ptr<Matrix>> streamed;
  };

  struct Memory {
    Memory(Arena& arena, const DeclaredShard& shard, const DeviceSizes& device);

    float* sums;        // From the CPU.
    std::byte* places;  // For one MLP's matrices.
  };

  void stream(HostMlp& mlp);
  void serve(const HostMlp& mlp, int rows);

  Device& device_;
  std::unique_ptr<Device> cpu_;
  int width_;
  WorkLimits limits_;
  std::unique_ptr<Mailbox> mailbox_;
  Buffer buffer_;
  Memory memory_;
  Buffer staged_input_;
  Buffer staged_sums_;
  Buffer cpu_input_;
  Buffer cpu_hidden_;
  std::deque<HostMlp> mlps_;
};

}  // namespace stoker
