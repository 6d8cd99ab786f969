#include "plan/plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/units.h"
#include "plan/load_guard.h"
#include "plan/planner.h"

namespace stoker {
namespace {

Plan plan_with(LoadMode mode, const Footprint& model, const Machine& machine, const PlanOptions& options) {
  planning::Layout layout{model,
                          machine,
                          options,
                          {.max_model_len = options.max_model_len.value_or(model.context_length),
                           .load_mode = mode,
                           .is_deterministic = options.deterministic,
                           .window = model.window}};
  place_weights(layout);
  size_states(layout);
  size_caches(layout);
  layout.needs = model.needs(layout.plan);  // A context that was cut needs smaller buffers.
  explain(layout);
  return std::move(layout.plan);
}

// A cache that may never fill is no reason to leave weights on disk.
// MLPs in RAM count twice: as the CPU's copy, and as the pages of the file that every prompt streams.
uint64_t resident_bytes(const Plan& plan) {
  const MemoryUse& ram = plan.report.ram;
  const bool streams_too = plan.placement.ram_mlp_count() > 0 && plan.load_mode != LoadMode::kMmap;
  return (streams_too ? ram.peak_bytes() : ram.committed_bytes()) - plan.cache_ram_bytes;
}

Verdict ram_pressure(const Plan& plan) {
  const MemoryUse& ram = plan.report.ram;
  if (ram.least_bytes() > refusal_level(ram.capacity_bytes)) return Verdict::kRefuse;
  return resident_bytes(plan) > warning_level(ram.capacity_bytes) ? Verdict::kWarn : Verdict::kOk;
}

}  // namespace

bool Placement::has_ram_experts() const {
  return std::ranges::any_of(ram_experts, [](int count) { return count > 0; });
}

int Placement::ram_mlp_count() const {
  return static_cast<int>(std::count(ram_mlps.begin(), ram_mlps.end(), true));
}

Shard Placement::gpu_shard(size_t card) const {
  if (splits_tensors()) return {.layers = {0, gpu_layers[card]}, .absent_experts = ram_experts};
  const int first = std::accumulate(gpu_layers.begin(), gpu_layers.begin() + card, cpu_layers);
  return {{first, gpu_layers[card]}, ram_experts, swaps_experts, ram_mlps, cpu_to_bus};
}

Plan make_plan(const Footprint& model, const Machine& machine, const PlanOptions& options) {
  planning::check_options(model, machine, options);
  Plan resident = plan_with(options.load_mode.value_or(LoadMode::kRead), model, machine, options);
  if (options.load_mode || ram_pressure(resident) == Verdict::kOk) return resident;
  Plan mapped = plan_with(LoadMode::kMmap, model, machine, options);
  if (ram_pressure(mapped) >= ram_pressure(resident)) return resident;
  mapped.report.note(fmt::format(
      "The weights are mapped, since reading them in would take {} of {} of RAM. See --load-mode.",
      format_size(resident_bytes(resident)), format_size(resident.report.ram.capacity_bytes)));
  return mapped;
}

}  // namespace stoker
