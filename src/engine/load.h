#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "device/device.h"
#include "engine/image_encoder.h"
#include "models/spec.h"
#include "plan/devices.h"
#include "plan/plan.h"
#include "progressive/stage_loader.h"
#include "state/tiers/tier_mover.h"
#include "step/executor.h"

namespace stoker {

// A model's spec, whose experts in RAM may point into `copies` in place of the file.
struct ResidentSpec {
  ModelSpec spec;
  Buffer copies;
  std::vector<ModelSpec> ranks;  // Its parts, with tensor parallelism.
  Pin pinned;                    // Of the weights that are streamed.
};

struct LoadedModel {
  Plan plan;
  std::unique_ptr<const ResidentSpec> resident;
  std::unique_ptr<Executor> executor;   // Owns the devices.
  std::unique_ptr<TierMover> mover;     // Null if the pool is the only tier.
  std::unique_ptr<StageLoader> stages;  // Null unless layers are missing.
  PerKind<PagePools> pools;
  std::string arithmetic_version;               // See DiskOpener.
  std::unique_ptr<ImageEncoder> image_encoder;  // Null unless the plan has one.
};

// The plan that `load_model` would follow. Throws Error.
Plan plan_on(const Devices& devices, const ModelSpec& spec, const PlanOptions& options);

// Gets a text that changes with the devices' arithmetic and with the layers that each runs.
using DiskOpener = std::function<std::optional<DiskOptions>(const std::string& arithmetic_version)>;

// Plans, logs the plan, loads the weights and warms the devices up. The spec's checkpoint must outlive the
// executor. Throws Error; for what does not fit, LoadRefused, before any weight is read.
LoadedModel load_model(const ModelSpec& spec, Devices devices, const PlanOptions& options,
                       const DiskOpener& open_disk = {}, const StartOptions& start = {});

}  // namespace stoker
