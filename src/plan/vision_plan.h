#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "models/vision/vision_spec.h"
#include "plan/plan.h"

namespace stoker {

// Chooses where the vision encoder runs and how large its images may be, so that text is served as well as
// without it. `plan_with` gets options in which that is settled, or which allow no images.
Plan plan_vision(const ModelSpec& spec, const PlanOptions& options,
                 const std::function<Plan(const PlanOptions&)>& plan_with);

// Adds what the encoder takes under such options. `cpu` gives the sizes in RAM.
void add_vision_needs(const VisionSpec& vision, const VisionOptions& settled, const Placement& placement,
                      std::span<const DeviceSizes* const> gpus, const DeviceSizes& cpu, ModelNeeds& needs);

// The first card that has layers, or nothing for the CPU.
std::optional<size_t> vision_card(const VisionOptions& settled, const Placement& placement);

inline ImageProcessor processor_for(const VisionSpec& vision, const VisionOptions& settled) {
  return vision.processor.with_tokens(settled.least_tokens, settled.most_tokens);
}

// The RAM for the embeddings of images, those in use and recent ones together.
uint64_t image_cache_bytes(const VisionSpec& vision, const VisionOptions& settled);

}  // namespace stoker
