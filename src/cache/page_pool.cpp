#include "cache/page_pool.h"

#include <cstring>

#include "base/error.h"

namespace stoker {

size_t PagePool::KeyHash::operator()(const Digest& key) const noexcept {
  size_t hash = 0;
  std::memcpy(&hash, key.data(), sizeof hash);
  return hash;
}

PageId PagePool::take() {
  STOKER_CHECK(held_count_ < capacity_);
  const PageId page = find_room();
  pages_[page] = {.holders = 1};
  ++held_count_;
  return page;
}

PageId PagePool::find_room() {
  if (!emptied_.empty()) {
    const PageId page = emptied_.back();
    emptied_.pop_back();
    return page;
  }
  if (std::ssize(pages_) < capacity_) {
    pages_.emplace_back();
    return static_cast<PageId>(pages_.size() - 1);
  }
  const PageId victim = evictable_.front();
  evictable_.pop_front();
  index_.erase(*pages_[victim].key);
  return victim;
}

void PagePool::hold(PageId page) {
  Page& entry = pages_[page];
  if (entry.holders++ > 0) return;
  STOKER_CHECK(entry.key);
  evictable_.erase(entry.place);
  ++held_count_;
}

void PagePool::release(PageId page) {
  Page& entry = pages_[page];
  STOKER_CHECK(entry.holders > 0);
  if (--entry.holders > 0) return;
  --held_count_;
  if (entry.key) {
    entry.place = evictable_.insert(evictable_.end(), page);
  } else {
    emptied_.push_back(page);
  }
}

void PagePool::publish(PageId page, const Digest& key) {
  if (index_.try_emplace(key, page).second) pages_[page].key = key;
}

std::optional<PageId> PagePool::find(const Digest& key) const {
  const auto found = index_.find(key);
  if (found == index_.end()) return std::nullopt;
  return found->second;
}

}  // namespace stoker
