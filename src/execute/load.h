#pragma once

#include <memory>
#include <optional>

#include "device/device.h"
#include "execute/start/stage_loader.h"
#include "execute/tiers/tier_mover.h"
#include "model/spec.h"
#include "plan/plan.h"
#include "step/executor.h"

namespace stoker {

struct LoadedModel {
  Plan plan;
  std::unique_ptr<Executor> executor;   // Owns the device.
  std::unique_ptr<TierMover> mover;     // Null if the pool is the only tier.
  std::unique_ptr<StageLoader> stages;  // Null unless layers are missing.
};

// Reads no weights. `sizes` are those of the machine's GPU if it has one, and else the CPU's. Throws Error.
Plan plan_model(const ModelSpec& spec, const DeviceSizes& sizes, const Machine& machine,
                const PlanOptions& options);

// Plans, logs the plan, loads the weights and warms the device up. The spec's checkpoint must outlive the
// executor. Throws Error; for what does not fit, LoadRefused, before any weight is read.
LoadedModel load_model(const ModelSpec& spec, std::unique_ptr<Device> device, const PlanOptions& options,
                       std::optional<DiskOptions> disk = {}, const StartOptions& start = {});

}  // namespace stoker
