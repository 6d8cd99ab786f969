#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "plan/plan.h"

// The stages of `make_plan`. Each has a file of its own and fills in its part of a draft.
namespace stoker::planning {

// Layers leave a GPU, and RAM fills past its warning, only to hold this many tokens.
constexpr int kUsefulContext = 4096;

struct Draft {
  const Footprint& model;
  const Machine& machine;
  const PlanOptions& options;
  Plan plan;
  std::vector<uint64_t> budgets;  // For each card.
  ModelNeeds needs;
  std::optional<uint64_t> reserved_pages;  // What the pool was given when the plan moved weights to RAM.

  uint64_t ram_bytes() const { return options.ram.value_or(machine.ram_bytes); }

  bool has_experts() const { return std::ranges::max(model.layers, {}, &LayerExperts::count).count > 0; }

  // For one sequence of this length, or of the longest if that is less.
  uint64_t pages_for(int tokens) const {
    return divide_up(std::min(tokens, plan.max_model_len), kPageTokens);
  }
  uint64_t tokens_in(uint64_t pool_bytes) const { return pool_bytes / model.page_bytes * kPageTokens; }
};

// Throws Error for settings that contradict the model or each other.
void check_options(const Footprint& model, const Machine& machine, const PlanOptions& options);

// Chooses the budgets, the placement and the limits on steps.
void place_weights(Draft& draft);

// The KV pool, the context that it allows, and the prefix cache below it.
void size_caches(Draft& draft);

// Completes the report: each memory's parts, the reasons, and the guard's verdict.
void explain(Draft& draft);

}  // namespace stoker::planning
