#pragma once

#include <functional>
#include <span>

#include "models/spec.h"
#include "plan/plan.h"

namespace stoker {

// Plans tensor parallelism with these shares for the cards, or a split by layers if there are none.
using PlanWithShares = std::function<Plan(std::span<const double> tensor_shares)>;

// Chooses how several cards share a model, and says why in the plan's report. Throws Error.
Plan plan_split(const ModelSpec& spec, const Machine& machine, const PlanOptions& options,
                const PlanWithShares& plan_with);

}  // namespace stoker
