#pragma once

#include <cstdint>
#include <vector>

#include "base/ids.h"
#include "cache/prefix_keys.h"
#include "cache/repairs.h"
#include "cache/tiers.h"

namespace stoker {

// A sequence's share of the cache. Its owner extends `keys`; only StateCache changes the rest.
struct SequenceState {
  PrefixKeys keys;
  std::vector<PageId> pages;
  int computed = 0;         // Tokens whose state is in `pages` once the planned steps and transfers have run.
  int reserved_pages = 0;   // Promised, and not taken yet.
  int published_pages = 0;  // At the front of `pages`.
  int arrived_pages = 0;    // Likewise: known not to be in transfer.
  int fresh_pages = 0;      // Likewise: known not to be stale.
  uint64_t resets_before = 0;  // If there has been another since its admission, it publishes nothing.
  Fetch fetch;
};

// Decides where the state of sequences lies, and what can be reused. Holds ids, no bytes. A page is shared
// from the moment that the step which fills it is scheduled, so a step must run once it has been committed.
class StateCache {
 public:
  explicit StateCache(int pages, int step_pages = 0, const TierLimits& limits = {},
                      int exact_layers = kAllLayers)
      : tiers_(pages, step_pages, limits), pool_(tiers_.pool()), repairs_(pool_, exact_layers) {}

  Tiers& tiers() { return tiers_; }
  const Tiers& tiers() const { return tiers_; }
  Repairs& repairs() { return repairs_; }
  const Repairs& repairs() const { return repairs_; }
  const PagePool& pool() const { return pool_; }
  int available_pages() const { return pool_.capacity() - pool_.held_count() - reserved_pages_; }

  // How many of the first `limit` tokens `match` is likely to find, in any tier. Takes logarithmic time.
  int estimate_match(const SequenceState& state, int limit) const;

  // For a sequence with no state: reserves room for `length` tokens, unless that would leave fewer than
  // `spare_pages`. It counts on sharing what others hold of the first `limit`, so `match` must come next.
  bool admit(SequenceState& state, int length, int limit, int spare_pages);

  // Makes sure of room for `length` tokens. A full pool is an ordinary result. Evicts nothing yet.
  bool reserve(SequenceState& state, int length);

  // Moves `computed` forward over state that exists already, at most to `limit`, within the reservation.
  // Returns the tokens by where they were found. While the sequence is fetching, it must be called again.
  PerTier<int> match(SequenceState& state, int limit);

  // Whether it waits for pages from a lower tier, and so can be in no step.
  bool is_fetching(SequenceState& state) const;

  // Whether it has pages of an earlier stage, and so can be in no step but a repair.
  bool is_behind(SequenceState& state) const;

  // The length to which it can grow now without evicting pages that are about to be saved.
  int affordable_length(const SequenceState& state) const;

  // Takes reserved pages for the next `count` tokens, which a step is about to compute.
  void commit(SequenceState& state, int count);

  // Gives up all pages. The full ones stay cached, and are evicted from the sequence's end backwards.
  void release(SequenceState& state);

  // Comes after all that a step takes.
  void write_ahead() { tiers_.write_ahead(reserved_pages_); }

  // Nothing that exists now, or follows from it, will be found again. Running sequences keep their pages.
  void reset();
  void forget_pool() { pool_.forget_all(); }  // While no sequence runs. Lower tiers stay as they are.

 private:
  int publishable_pages(const SequenceState& state) const;
  void publish(const SequenceState& state, int index);
  void change_reservation(SequenceState& state, int pages);

  Tiers tiers_;
  PagePool& pool_;
  Repairs repairs_;
  int reserved_pages_ = 0;
  uint64_t resets_ = 0;
};

}  // namespace stoker
