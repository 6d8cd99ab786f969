#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "base/tenant.h"
#include "state/prefix_index.h"

namespace stoker {

// The ids of one tier's entries, shared by reference count. A published page that nobody holds can still be
// found by its key, until it is evicted. It goes through these states:
//
//   held -> dirty (cached, with no copy planned in the tier below) -> clean (may be evicted at no loss)
//
// Pages leave each state in the order of their release, shifted by their priority: with each point of
// priority a page counts as released one whole turnover of the pool later.
class PagePool {
  using Queue = std::multimap<int64_t, PageId>;  // By the time of release.

 public:
  struct Page {
    int holders = 0;
    std::optional<Digest> key;
    bool is_arriving = false;  // A transfer is filling it.
    bool is_clean = false;
    int priority = 0;
    uint64_t last_save = 0;  // The number of the last transfer to RAM that reads it.
    Queue::iterator place;   // In one of the queues, while it has a key and no holder.
  };

  PagePool(PrefixIndex& index, Tier tier, int capacity) : index_(index), tier_(tier), capacity_(capacity) {}

  int capacity() const { return capacity_; }
  void grow_to(int capacity) { capacity_ = capacity; }

  struct Relocation {
    PageId from;
    PageId to;
  };

  // Evicts the pages that are too many, and gives lower ids to the others that need them. The caller must
  // copy their content. Nothing, and no change, while a page with one of the higher ids is held.
  std::optional<std::vector<Relocation>> shrink_to(int capacity);

  int held_count() const { return held_count_; }
  int dirty_count() const { return static_cast<int>(dirty_.size()); }          // Not held.
  int ready_count() const { return capacity_ - held_count_ - dirty_count(); }  // Empty or clean.
  int used_count() const { return static_cast<int>(pages_.size()); }  // Higher ids have never been taken.
  int filled_count() const { return used_count() - static_cast<int>(emptied_.size()); }

  const Page& operator[](PageId page) const { return pages_[page]; }
  void set_arriving(PageId page, bool is_arriving) { pages_[page].is_arriving = is_arriving; }

  // Takes effect at the page's next release.
  void set_priority(PageId page, int priority) { pages_[page].priority = priority; }

  // Holds a page for new content. At least one must be free of holders. Prefers an emptied page, so that
  // untouched memory stays untouched, then an unused one, and last evicts the one that was released longest
  // ago.
  PageId take();
  Page next_taken() const;  // The page that `take` would return, as it is now.

  void hold(PageId page);
  void release(PageId page, bool is_clean = false);

  PageId oldest_dirty() const { return dirty_.begin()->second; }
  std::vector<PageId> in_eviction_order() const;  // Those that are cached and not held.
  void clean_oldest(uint64_t save = 0);

  // Names the content of a held page, unless another page has that key already.
  void publish(PageId page, const Digest& key, int priority = 0);
  std::optional<PageId> find(const Digest& key) const { return index_.find(key, tier_); }

  // The page can no longer be found. Its holders keep it.
  void forget(PageId page);
  void forget_all(TenantId owner = kSoleTenant);

 private:
  Queue& queue_of(const Page& page) { return page.is_clean ? clean_ : dirty_; }
  PageId next_victim() const { return (clean_.empty() ? dirty_ : clean_).begin()->second; }

  PrefixIndex& index_;
  Tier tier_;
  int capacity_;
  int held_count_ = 0;
  std::vector<Page> pages_;  // Grows as pages are first used.
  std::vector<PageId> emptied_;
  int64_t time_ = 0;  // Counts the pages that have been taken.
  Queue clean_;
  Queue dirty_;
};

}  // namespace stoker
