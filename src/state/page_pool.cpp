#include "state/page_pool.h"

#include <algorithm>

#include "base/error.h"
#include "state/prefix_keys.h"

namespace stoker {

std::optional<std::vector<PagePool::Relocation>> PagePool::shrink_to(int capacity) {
  const int kept = std::min(capacity, used_count());
  if (std::any_of(pages_.begin() + kept, pages_.end(), [](const Page& page) { return page.holders > 0; }))
    return std::nullopt;
  while (filled_count() > capacity) forget(next_victim());
  std::erase_if(emptied_, [&](PageId page) { return page >= kept; });
  std::vector<Relocation> relocations;
  for (PageId from = kept; from < used_count(); ++from) {
    const Page& page = pages_[from];
    if (!page.key) continue;
    const PageId to = emptied_.back();
    emptied_.pop_back();
    index_.remove(*page.key, tier_);
    index_.add(*page.key, tier_, to);
    page.place->second = to;
    pages_[to] = page;
    relocations.push_back({from, to});
  }
  pages_.resize(kept);
  capacity_ = capacity;
  return relocations;
}

PageId PagePool::take() {
  STOKER_CHECK(held_count_ < capacity_);
  if (emptied_.empty() && used_count() < capacity_) {
    emptied_.push_back(used_count());
    pages_.emplace_back();
  }
  if (emptied_.empty()) forget(next_victim());
  const PageId page = emptied_.back();
  emptied_.pop_back();
  pages_[page] = {.holders = 1};
  ++held_count_;
  ++time_;
  return page;
}

PagePool::Page PagePool::next_taken() const {
  STOKER_CHECK(held_count_ < capacity_);
  if (!emptied_.empty()) return pages_[emptied_.back()];
  return used_count() < capacity_ ? Page{} : pages_[next_victim()];
}

void PagePool::hold(PageId page) {
  Page& entry = pages_[page];
  if (entry.holders++ > 0) return;
  STOKER_CHECK(entry.key);
  queue_of(entry).erase(entry.place);
  ++held_count_;
}

void PagePool::release(PageId page, bool is_clean) {
  Page& entry = pages_[page];
  STOKER_CHECK(entry.holders > 0);
  if (--entry.holders > 0) return;
  --held_count_;
  if (entry.key) {
    entry.is_clean = is_clean;
    Queue& queue = queue_of(entry);
    entry.place = queue.emplace_hint(queue.end(), time_ + int64_t{entry.priority} * capacity_, page);
  } else {
    emptied_.push_back(page);
  }
}

std::vector<PageId> PagePool::in_eviction_order() const {
  std::vector<PageId> pages;
  for (const Queue* queue : {&clean_, &dirty_}) {
    for (const auto& [time, page] : *queue) pages.push_back(page);
  }
  return pages;
}

void PagePool::clean_oldest(uint64_t save) {
  Page& entry = pages_[oldest_dirty()];
  entry.is_clean = true;
  entry.last_save = std::max(entry.last_save, save);
  entry.place = clean_.insert(clean_.end(), dirty_.extract(entry.place));
}

void PagePool::publish(PageId page, const Digest& key, int priority) {
  if (!index_.add(key, tier_, page)) return;
  pages_[page].key = key;
  pages_[page].priority = priority;
}

void PagePool::forget(PageId page) {
  Page& entry = pages_[page];
  if (!entry.key) return;
  index_.remove(*entry.key, tier_);
  entry.key.reset();
  if (entry.holders > 0) return;
  queue_of(entry).erase(entry.place);
  emptied_.push_back(page);
}

void PagePool::forget_all(TenantId owner) {
  for (PageId page = used_count() - 1; page >= 0; --page) {
    const std::optional<Digest>& key = pages_[page].key;
    if (key && owns_entry(owner, *key)) forget(page);
  }
}

}  // namespace stoker
