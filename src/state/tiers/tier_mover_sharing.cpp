#include <algorithm>
#include <cstring>
#include <utility>

#include "state/state_cache.h"
#include "state/tiers/tier_mover.h"
#include "step/tier_sizes.h"

// How one model's tiers grow and shrink beside those of others. RAM changes hands in slabs.
namespace stoker {
namespace {

// Small budgets get smaller slabs, or the first slab of each model would be most of them.
constexpr uint64_t kLeastSlabsInBudget = 32;

}  // namespace

void TierMover::join(std::shared_ptr<RamBudget> budget) {
  PerKind<uint64_t> entry_bytes{};
  for (const EntryKind kind : kEntryKinds) entry_bytes[kind] = stores_[kind].entry_bytes;
  const PerKind<int> most_entries = divide_tier(budget->most_bytes(), entry_bytes);
  uint64_t least_bytes = 0;
  for (const EntryKind kind : kEntryKinds) {
    Store& store = stores_[kind];
    if (store.most_entries == 0) continue;
    // No slab is larger than the plan's part for this model, which is there whatever the others hold.
    const uint64_t finest = std::max<uint64_t>(most_entries[kind] / kLeastSlabsInBudget, 1);
    store.slab_entries =
        static_cast<int>(std::min<uint64_t>(finest, std::min(store.slab_entries, store.most_entries)));
    store.slabs.resize(std::max(most_entries[kind] / store.slab_entries, 1));
    store.most_entries = static_cast<int>(store.slabs.size()) * store.slab_entries;
    store.ordered_slabs = store.taken_slabs = 1;
    least_bytes += store.slab_bytes();
  }
  account_.emplace(std::move(budget), least_bytes, on_completion_);
}

void TierMover::balance(StateCache& cache) {
  if (disk_) {
    for (const auto& [kind, key] : disk_->take_evicted()) cache.tiers(kind).forget_on_disk(key);
  }
  if (!account_) return;
  if (account_->must_give_way()) give_way(cache);
  for (const EntryKind kind : kEntryKinds) {
    if (stores_[kind].most_entries > 0) grow(kind, cache.tiers(kind));
  }
}

// The tier stays half as large again as its content, since pinning takes about as long as filling.
void TierMover::grow(EntryKind kind, Tiers& tiers) {
  Store& store = stores_[kind];
  if (!can_pin_) {
    tiers.set_ram_can_grow(false);
    const std::scoped_lock lock(mutex_);
    store.ordered_slabs = completions_[kind].usable_ram_pages / store.slab_entries;
    return;
  }
  const int64_t filled = tiers[Tier::kRam].filled_count();
  const int64_t wanted =
      std::min<int64_t>(filled + std::max<int64_t>(filled / 2, store.slab_entries), store.most_entries);
  while (int64_t{store.taken_slabs} * store.slab_entries < wanted && account_->take(store.slab_bytes()))
    ++store.taken_slabs;
  for (; store.ordered_slabs < store.taken_slabs && account_->is_covered(); ++store.ordered_slabs)
    pinner_.run([this, kind] { pin_next_slab(kind); });

  const bool is_growing = tiers[Tier::kRam].capacity() < store.taken_slabs * store.slab_entries;
  tiers.set_ram_can_grow(
      is_growing || (store.taken_slabs < std::ssize(store.slabs) && account_->can_take(store.slab_bytes())));
}

// One slab at a time, since requests wait meanwhile. Where that slab is in use, a later call tries again.
void TierMover::give_way(StateCache& cache) {
  const EntryKind kind = std::ranges::max(kEntryKinds, {}, [&](EntryKind each) {
    return std::max(stores_[each].taken_slabs - 1, 0) * stores_[each].slab_bytes();
  });
  Store& store = stores_[kind];
  if (store.taken_slabs == store.ordered_slabs) {
    Tiers& tiers = cache.tiers(kind);
    if (tiers[Tier::kRam].capacity() < store.ordered_slabs * store.slab_entries) return;
    const int kept = (store.ordered_slabs - 1) * store.slab_entries;
    const auto relocations = tiers.shrink_ram(kept);
    if (!relocations) return;
    for (const auto [from, to] : *relocations) std::memcpy(store.at(to), store.at(from), store.entry_bytes);
    const Slab freed = std::move(store.slabs[--store.ordered_slabs]);
    const std::scoped_lock lock(mutex_);
    completions_[kind].usable_ram_pages = kept;
  }
  --store.taken_slabs;
  account_->give_back(store.slab_bytes());
}

}  // namespace stoker
