#pragma once

#include <vector>

#include "base/ids.h"
#include "cache/page_pool.h"
#include "cache/prefix_keys.h"

namespace stoker {

// A sequence's share of the cache. Its owner extends `keys`; only StateCache changes the rest.
struct SequenceState {
  PrefixKeys keys;
  std::vector<PageId> pages;
  int computed = 0;         // Tokens whose state is in `pages` once the scheduled steps have run.
  int reserved_pages = 0;   // Promised, and not taken yet.
  int published_pages = 0;  // At the front of `pages`.
};

// Decides where the state of sequences lies, and what can be reused. Holds ids, no bytes. A page is shared
// from the moment that the step which fills it is scheduled, so a step must run once it has been committed.
class StateCache {
 public:
  explicit StateCache(int pages) : pool_(pages) {}

  const PagePool& pool() const { return pool_; }
  int available_pages() const { return pool_.capacity() - pool_.held_count() - reserved_pages_; }

  // How many of the first `limit` tokens `match` is likely to find. Takes logarithmic time.
  int estimate_match(const SequenceState& state, int limit) const;

  // For a sequence with no state: reserves room for `length` tokens, unless that would leave fewer than
  // `spare_pages`. It counts on sharing what others hold of the first `limit`, so `match` must come next.
  bool admit(SequenceState& state, int length, int limit, int spare_pages);

  // Makes sure of room for `length` tokens. A full pool is an ordinary result. Evicts nothing yet.
  bool reserve(SequenceState& state, int length);

  // Moves `computed` forward over state that exists already, at most to `limit`, within the reservation.
  void match(SequenceState& state, int limit);

  // Takes reserved pages for the next `count` tokens, which a step is about to compute.
  void commit(SequenceState& state, int count);

  // Gives up all pages. The full ones stay cached, and are evicted from the sequence's end backwards.
  void release(SequenceState& state);

 private:
  void change_reservation(SequenceState& state, int pages);

  PagePool pool_;
  int reserved_pages_ = 0;
};

}  // namespace stoker
