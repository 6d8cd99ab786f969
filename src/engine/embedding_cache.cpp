#include "engine/embedding_cache.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace stoker {
namespace {

// Entries are searched one by one, so small ones count as large enough to be few.
uint64_t charge_for(const EmbeddingCache::Entry& entry) {
  return std::max<uint64_t>(sizeof(float) * entry.numbers, 64 * kKiB);
}

}  // namespace

class EmbeddingCache::EntryClaim final : public EmbeddingSource::Claim {
 public:
  EntryClaim(std::shared_ptr<EmbeddingCache> cache, Entries::iterator entry)
      : cache_(std::move(cache)), entry_(entry) {
    ++entry_->claims;
  }
  EntryClaim(const EntryClaim&) = delete;
  ~EntryClaim() override { cache_->release(entry_); }

  std::span<const float> rows() const override {
    return entry_->is_made ? entry_->rows() : std::span<float>();
  }

 private:
  std::shared_ptr<EmbeddingCache> cache_;
  Entries::iterator entry_;
};

std::shared_ptr<const EmbeddingSource::Claim> EmbeddingCache::claim(
    const std::shared_ptr<const InputImage>& image) {
  const std::scoped_lock lock(mutex_);
  auto entry = std::ranges::find(entries_, image->digest, &Entry::digest);
  if (entry == entries_.end()) {
    entry = entries_.emplace(entries_.end());
    entry->digest = image->digest;
    entry->numbers = static_cast<size_t>(image->layout.all_tokens()) * width_;
    entry->image = image;
    changed_.notify_all();
  }
  return std::make_shared<EntryClaim>(shared_from_this(), entry);
}

void EmbeddingCache::release(Entries::iterator entry) {
  const std::scoped_lock lock(mutex_);
  if (--entry->claims > 0) return;
  if (entry->is_made) {
    entries_.splice(entries_.end(), entries_, entry);
  } else if (!entry->has_room) {
    entries_.erase(entry);
  }
  changed_.notify_all();
}

EmbeddingCache::Entry* EmbeddingCache::begin_next(const std::stop_token& stop) {
  Entries evicted;  // Freed after the mutex, which the engine's thread takes too.
  std::unique_lock lock(mutex_);
  Entries::iterator next;
  const bool has_work = changed_.wait(lock, stop, [&] {
    next = std::ranges::find(entries_, false, &Entry::has_room);
    return next != entries_.end() && make_room(*next, evicted);
  });
  if (!has_work || stop.stop_requested()) return nullptr;
  next->has_room = true;
  used_bytes_ += charge_for(*next);
  return &*next;
}

bool EmbeddingCache::make_room(const Entry& entry, Entries& evicted) {
  const auto fits = [&] { return used_bytes_ == 0 || used_bytes_ + charge_for(entry) <= budget_bytes_; };
  for (auto next = entries_.begin(); next != entries_.end() && !fits();) {
    const auto old = next++;
    if (!old->is_made || old->claims > 0) continue;
    used_bytes_ -= charge_for(*old);
    evicted.splice(evicted.end(), entries_, old);
  }
  return fits();
}

// One that was given up may have been claimed again since, and is then next in the queue.
void EmbeddingCache::finish(Entry& entry, bool is_made) {
  const std::scoped_lock lock(mutex_);
  entry.has_room = entry.is_made = is_made;
  if (is_made) return entry.image.reset();
  used_bytes_ -= charge_for(entry);
  entry.memory.reset();
  if (entry.claims == 0) entries_.remove_if([&](const Entry& each) { return &each == &entry; });
}

}  // namespace stoker
