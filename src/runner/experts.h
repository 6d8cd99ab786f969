#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/arena.h"
#include "device/device.h"
#include "runner/declared_shard.h"
#include "runner/host_mixer.h"

namespace stoker {

// Decides where the experts of a shard's layers run. Those that the device lacks stay in RAM, as the file has
// them. For a few tokens the CPU computes them there; for many they are streamed to the device, a layer at a
// time. In between, the busy ones are streamed and the CPU computes the others.
class Experts {
 public:
  static size_t layer_bytes(const RoutedExperts& experts, int absent, const DeviceSizes& device);
  static size_t working_bytes(const DeclaredShard& shard, const DeviceSizes& device);

  // For a shard with at least one layer of experts.
  Experts(const DeclaredShard& shard, Device& device, int host_threads);

  // The first `absent` experts stay in RAM. The result must live as long as this is used. `loader` is the
  // device or its second stream; with none absent, loading is safe beside the steps.
  std::unique_ptr<LoadedExperts> load_layer(Device& loader, const RoutedExperts& experts, int absent);

  bool some_are_absent() const { return host_.has_value(); }
  bool can_capture(int rows) const { return !host_ || rows <= most_host_rows_; }

  // A replayed graph waits for the CPU's part of each layer, which this computes. `rows` leaves out the
  // padding.
  void serve_replay(int rows);

  // Between steps: now and then gives the places of idle experts to busy ones.
  void adapt();

 private:
  struct ExpertLayer;

  struct StreamingMemory {
    StreamingMemory(Arena& arena, const DeclaredShard& shard, const DeviceSizes& device);

    ExpertWeights* whole_table;  // Of one layer, its streamed experts included.
    std::byte* places;
  };

  // An expert on its way to a place on the device.
  struct Arrival {
    ExpertLayer* layer;
    int expert;
    std::byte* place;
  };

  static void load(Device& device, std::span<const Arrival> arrivals);
  PartialSums mix(ExpertLayer& layer, MixExpertsArgs args, bool is_captured);
  PartialSums mix_on_both(ExpertLayer& layer, MixExpertsArgs args);
  std::vector<int> share_of_bus(std::vector<int> chosen, std::span<const int> tokens) const;
  const ExpertWeights* stream_experts(const ExpertLayer& layer, std::span<const int> experts);
  void serve(ExpertLayer& layer, int rows);

  Device& device_;
  bool swaps_;
  int most_host_rows_;
  int most_shared_rows_;
  double busy_tokens_;  // For which the CPU needs as long to compute an expert as the bus to carry it.
  int steps_ = 0;
  Buffer streaming_buffer_;
  StreamingMemory streaming_;
  std::optional<HostMixer> host_;
  std::vector<ExpertLayer*> partly_in_ram_;  // In the order in which they run.
};

}  // namespace stoker
