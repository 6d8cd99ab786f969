#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "plan/plan.h"

// Divides one machine among several models.
namespace stoker {

// Bytes of RAM, and of each card as CUDA numbers them.
struct MemoryClaim {
  static constexpr int kRam = -1;

  uint64_t of(int memory) const { return bytes.contains(memory) ? bytes.at(memory) : 0; }
  MemoryClaim& operator+=(const MemoryClaim& other);

  // Adds `other` if the sum fits in `capacity`, and says whether it does.
  bool add_within(const MemoryClaim& other, const MemoryClaim& capacity);

  std::map<int, uint64_t> bytes;
};

struct ModelToPlace {
  PlanOptions options;
  std::vector<int> cards;                        // Those of the machine that `plan` plans for.
  std::function<Plan(const PlanOptions&)> plan;  // Must neither throw nor refuse for `options`.
};

struct Allotment {
  PlanOptions options;  // With budgets that hold the model to its claim.
  Plan plan;
  MemoryClaim claim;
  bool is_resident = false;  // It fits beside the residents before it in the list, so it can load at once.
};

struct SharedPlan {
  MemoryClaim capacity;  // Any models whose claims fit in this together may be loaded together.
  std::vector<Allotment> models;
  // The RAM tier that the models share. Each plan counts only a part. 0 unless several models have a cache.
  uint64_t cache_ram_bytes = 0;
};

// As many models as fit with `least_context` tokens of KV cache each, the smallest first, share the machine,
// and divide what is left over. Each other model gets all but the part of the smallest ones that can stay
// beside it. A pure function.
SharedPlan plan_together(std::vector<ModelToPlace> models, int least_context);

// How much of SharedPlan::cache_ram_bytes the `loaded` models may use together: their own parts, and those of
// the others as far as RAM has room.
uint64_t room_for_ram_tier(std::span<const Plan* const> loaded, uint64_t cache_ram_bytes,
                           const MemoryClaim& capacity);

}  // namespace stoker
