#include "plan/sharing.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "device/cuda/cuda.h"
#include "plan/load_guard.h"
#include "step/tier_sizes.h"

namespace stoker {
namespace {

constexpr int kRam = MemoryClaim::kRam;

// Each model's plan counts the driver's context, but a process has only one on a card. So claims leave it
// out.
constexpr uint64_t kContextBytes = kCudaStartBytes - kCudaSecondStreamBytes;

// With less room than for this many tokens, the planner moves a model's experts to RAM.
constexpr int kContextOfExperts = 32768;

// Whether the model keeps anything of a request in a cache. An encoder does not.
bool has_cache(const Plan& plan) { return plan.kv_bytes > 0 || plan.states > 0; }

uint64_t ram_tier_bytes(const Plan& plan) { return plan.cache_ram_is_buffer ? 0 : plan.cache_ram_bytes; }

// Gives each model with a cache a part of --cache-ram to plan with. Returns SharedPlan::cache_ram_bytes.
uint64_t divide_ram_tier(std::span<ModelToPlace> models) {
  std::vector<std::pair<PlanOptions*, Plan>> caching;
  for (ModelToPlace& model : models) {
    if (Plan alone = model.plan(model.options); has_cache(alone))
      caching.emplace_back(&model.options, std::move(alone));
  }
  if (caching.size() < 2) return 0;
  uint64_t whole = 0;
  for (const auto& [options, alone] : caching) {
    whole = std::max(whole, options->cache_ram_bytes.value_or(ram_tier_bytes(alone)));
    if (!options->cache_ram_bytes) continue;
    const uint64_t least = std::min(total_bytes({{1, 1, 1}}, alone.entry_bytes()), *options->cache_ram_bytes);
    options->cache_ram_bytes = std::max(*options->cache_ram_bytes / caching.size(), least);
  }
  return whole;
}

bool leaves_weights_in_ram(const Plan& plan) {
  return !plan.report.gpus.empty() && plan.placement.has_ram_weights();
}

// One model's demands.
class Demand {
 public:
  Demand(const ModelToPlace& model, int least_context) : model_(model), alone_(model.plan(model.options)) {
    whole_.bytes[kRam] = warning_level(alone_.report.ram.capacity_bytes);
    for (size_t card = 0; card < model.cards.size(); ++card) {
      whole_.bytes[model.cards[card]] =
          saturating_subtract(alone_.report.gpus[card].capacity_bytes, kContextBytes);
    }
    least_ = need_for(least_context);
    if (!leaves_weights_in_ram(alone_) && leaves_weights_in_ram(allot(least_).plan))
      least_ = need_for(kContextOfExperts);
  }

  const MemoryClaim& whole() const { return whole_; }
  const MemoryClaim& least() const { return least_; }

  // Whether more of this memory than the least would be of use to it.
  bool grows_in(int memory) const { return has_cache(alone_) && whole_.bytes.contains(memory); }

  // The largest part that it needs of any memory.
  double size() const {
    double most = 0;
    for (const auto& [memory, bytes] : least_.bytes)
      most = std::max(most, static_cast<double>(bytes) / static_cast<double>(whole_.of(memory) + 1));
    return most;
  }

  // A model that cannot run within the claim gets the whole machine.
  Allotment allot(const MemoryClaim& claim) const {
    PlanOptions options = model_.options;
    options.gpu_memory.clear();
    for (const int card : model_.cards) options.gpu_memory.push_back(claim.of(card) + kContextBytes);
    // The planner fills RAM up to the warning level.
    if (claim.of(kRam) < whole_.of(kRam)) options.ram = divide_up<uint64_t>(claim.of(kRam), 8) * 10;
    Plan plan = model_.plan(options);
    if (plan.report.verdict() == Verdict::kRefuse) return {model_.options, alone_, whole_};
    return {std::move(options), std::move(plan), claim};
  }

 private:
  MemoryClaim need_for(int context) const {
    const Plan plan = model_.plan(frugal_options(context));
    MemoryClaim need;
    need.bytes[kRam] = plan.report.ram.committed_bytes() + (plan.maps_experts() ? plan.ram_weight_bytes : 0);
    for (size_t card = 0; card < model_.cards.size(); ++card) {
      const int memory = model_.cards[card];
      const uint64_t bytes = saturating_subtract(plan.report.gpus[card].peak_bytes(), kContextBytes);
      // A model that outgrows the card anyway can move some more to RAM, and leave room for small ones.
      need.bytes[memory] = leaves_weights_in_ram(alone_) ? std::min(bytes, whole_.of(memory) / 4 * 3) : bytes;
      need.bytes[kRam] += bytes - need.bytes[memory];
    }
    for (auto& [memory, bytes] : need.bytes) bytes = std::min(bytes, whole_.of(memory));
    return need;
  }

  // The user's sizes, and the smallest useful ones for all else.
  PlanOptions frugal_options(int context) const {
    constexpr int kSequencesWithStates = 4;
    constexpr int kSnapshots = 6;
    PlanOptions options = model_.options;
    options.cache_ram_bytes = options.cache_ram_bytes.value_or(0);
    if (alone_.states > 0) {
      options.max_num_seqs =
          options.max_num_seqs.value_or(std::min(alone_.max_num_seqs, kSequencesWithStates));
      options.state_snapshots = options.state_snapshots.value_or(kSnapshots);
    }
    if (alone_.kv_bytes == 0 || options.kv_cache_memory_bytes) return options;
    const int tokens = std::min(options.max_model_len.value_or(context), alone_.max_model_len);
    const uint64_t pages = divide_up(tokens, kPageTokens) + 1;
    options.kv_cache_memory_bytes =
        std::min(pages * (alone_.page_bytes + alone_.window_page_bytes), alone_.kv_bytes);
    return options;
  }

  const ModelToPlace& model_;
  Plan alone_;
  MemoryClaim whole_;
  MemoryClaim least_;
};

// Each memory's rest goes in equal parts to the models that can use it.
std::vector<MemoryClaim> divide_among(std::span<const Demand* const> group, const MemoryClaim& capacity) {
  MemoryClaim needed;
  for (const Demand* model : group) needed += model->least();
  std::vector<MemoryClaim> claims;
  for (const Demand* model : group) {
    MemoryClaim& claim = claims.emplace_back(model->least());
    for (auto& [memory, bytes] : claim.bytes) {
      if (!model->grows_in(memory)) continue;
      const auto takers =
          std::ranges::count_if(group, [key = memory](auto* each) { return each->grows_in(key); });
      bytes += (capacity.of(memory) - needed.of(memory)) / takers;
    }
  }
  return claims;
}

// All of its memories but what those claims take that leave it enough.
MemoryClaim claim_beside(const Demand& model, std::span<const MemoryClaim> smallest,
                         const MemoryClaim& capacity) {
  MemoryClaim taken = model.least();
  for (const MemoryClaim& claim : smallest) taken.add_within(claim, capacity);
  MemoryClaim claim = model.least();
  for (auto& [memory, bytes] : claim.bytes) {
    if (model.grows_in(memory)) bytes += capacity.of(memory) - taken.of(memory);
  }
  return claim;
}

}  // namespace

MemoryClaim& MemoryClaim::operator+=(const MemoryClaim& other) {
  for (const auto& [memory, more] : other.bytes) bytes[memory] += more;
  return *this;
}

bool MemoryClaim::add_within(const MemoryClaim& other, const MemoryClaim& capacity) {
  for (const auto& [memory, more] : other.bytes) {
    if (of(memory) + more > capacity.of(memory)) return false;
  }
  *this += other;
  return true;
}

SharedPlan plan_together(std::vector<ModelToPlace> models, int least_context) {
  SharedPlan shared{.models = std::vector<Allotment>(models.size()),
                    .cache_ram_bytes = divide_ram_tier(models)};
  std::vector<Demand> demands;
  demands.reserve(models.size());
  std::vector<const Demand*> by_size;
  for (const ModelToPlace& model : models) {
    by_size.push_back(&demands.emplace_back(model, least_context));
    for (const auto& [memory, bytes] : demands.back().whole().bytes)
      shared.capacity.bytes[memory] = std::max(bytes, shared.capacity.of(memory));
  }
  std::ranges::stable_sort(by_size, {}, &Demand::size);

  MemoryClaim needed;
  std::vector<const Demand*> group;
  std::vector<const Demand*> others;
  for (const Demand* model : by_size)
    (needed.add_within(model->least(), shared.capacity) ? group : others).push_back(model);
  const std::vector<MemoryClaim> claims = divide_among(group, shared.capacity);
  const auto allot = [&](const Demand* model, const MemoryClaim& claim) {
    shared.models[model - demands.data()] = model->allot(claim);
  };
  for (size_t rank = 0; rank < group.size(); ++rank) allot(group[rank], claims[rank]);
  for (const Demand* model : others) allot(model, claim_beside(*model, claims, shared.capacity));

  MemoryClaim resident;
  for (Allotment& model : shared.models)
    model.is_resident = resident.add_within(model.claim, shared.capacity);
  return shared;
}

uint64_t room_for_ram_tier(std::span<const Plan* const> loaded, uint64_t cache_ram_bytes,
                           const MemoryClaim& capacity) {
  uint64_t parts = 0;
  uint64_t planned = 0;
  for (const Plan* plan : loaded) {
    parts += ram_tier_bytes(*plan);
    planned += plan->report.ram.peak_bytes();
  }
  return parts + std::min(saturating_subtract(cache_ram_bytes, parts),
                          saturating_subtract(capacity.of(kRam), planned));
}

}  // namespace stoker
