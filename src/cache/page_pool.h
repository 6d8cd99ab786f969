#pragma once

#include <cstddef>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/ids.h"
#include "base/sha256.h"

namespace stoker {

// The ids of fixed-size pages of attention state, shared between sequences by reference count. A published
// page that nobody holds can still be found by its key, until it is handed out again.
class PagePool {
 public:
  explicit PagePool(int capacity) : capacity_(capacity) {}

  int capacity() const { return capacity_; }
  int held_count() const { return held_count_; }
  int holders(PageId page) const { return pages_[page].holders; }

  // Holds a page for new content; not all may be held. Prefers an emptied page, so that untouched memory
  // stays untouched, then an unused one, and last evicts the one that was released longest ago.
  PageId take();

  void hold(PageId page);
  void release(PageId page);

  // Names the content of a held page, unless another page has that key already.
  void publish(PageId page, const Digest& key);
  std::optional<PageId> find(const Digest& key) const;

 private:
  struct Page {
    int holders = 0;
    std::optional<Digest> key;
    std::list<PageId>::iterator place;  // In `evictable_`, while it has a key and no holder.
  };
  struct KeyHash {
    size_t operator()(const Digest& key) const noexcept;
  };

  PageId find_room();

  int capacity_;
  int held_count_ = 0;
  std::vector<Page> pages_;  // Grows as pages are first used.
  std::vector<PageId> emptied_;
  std::list<PageId> evictable_;  // Next victim first.
  std::unordered_map<Digest, PageId, KeyHash> index_;
};

}  // namespace stoker
