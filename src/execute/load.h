#pragma once

#include <memory>

#include "device/device.h"
#include "model/spec.h"
#include "plan/plan.h"
#include "step/executor.h"

namespace stoker {

struct LoadedModel {
  Plan plan;
  std::unique_ptr<Executor> executor;  // Owns the device.
};

// Plans, loads the weights and warms the device up. The caller logs the plan's notes. The spec's checkpoint
// must outlive the executor. Throws Error; for a size that does not fit, before any weight is read.
LoadedModel load_model(const ModelSpec& spec, std::unique_ptr<Device> device, const PlanOptions& options);

}  // namespace stoker
