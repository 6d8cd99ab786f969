#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "device/cpu/cpu.h"
#include "device/device.h"
#include "host/gpus.h"
#include "models/spec.h"
#include "plan/plan.h"

namespace stoker {

// What --device says.
struct DeviceChoice {
  std::vector<int> cards = {0};  // As CUDA numbers them. One that is named twice acts as two.
  bool is_automatic = true;      // The CPU will do where no card can be used.
  bool is_counted = false;       // A flag has said how many cards to take, but not which.

  // From auto, cpu, cuda, cuda:N, or a list such as cuda:0,cuda:1. Throws Error.
  static DeviceChoice parse(std::string_view text);

  // Whether the model's needs decide how many cards it gets, since no flag does.
  bool may_grow(const PlanOptions& options) const;

  // If so, the fewest of the listed cards that hold the model with a fair context, or else all that can be
  // used. It touches none of them. Throws Error.
  DeviceChoice grown_for(const ModelSpec& spec, std::span<const Gpu> listed, int threads,
                         const PlanOptions& options) const;

  // One of `cards` as a plan sees it. Those that are the same card share its free memory.
  Machine::Card describe(int ordinal, const Gpu& gpu) const;
};

// The processors that a model may use.
struct Devices {
  Machine machine;
  std::vector<std::unique_ptr<Device>> gpus;  // As in `machine`.
  int threads = 0;                            // On the CPU; 0 for all that are usable.

  // Throws Error.
  static Devices open(const DeviceChoice& choice, int threads);
};

CpuLayout cpu_layout_for(LoadMode mode);
std::unique_ptr<Device> make_cpu_device_for(LoadMode mode, int threads);

}  // namespace stoker
