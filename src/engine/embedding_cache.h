#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>

#include "device/device.h"
#include "engine/input_image.h"
#include "step/embedding_source.h"

namespace stoker {

// The embeddings of images within a budget of RAM: those that sequences have claimed, and then those that
// were used last. Claims on embeddings that are yet to be made form the encoder's queue. Safe from any
// thread.
class EmbeddingCache : public std::enable_shared_from_this<EmbeddingCache> {
 public:
  struct Entry {
    Digest digest{};
    size_t numbers = 0;
    std::shared_ptr<const InputImage> image;  // Until it is made.
    Buffer memory;
    std::atomic<bool> is_made = false;
    std::atomic<int> claims = 0;
    bool has_room = false;  // It counts towards the budget, as it is being made or has been.

    std::span<float> rows() const { return {reinterpret_cast<float*>(memory.get()), numbers}; }
  };

  // The budget must hold the largest image.
  EmbeddingCache(uint64_t budget_bytes, int width) : budget_bytes_(budget_bytes), width_(width) {}

  std::shared_ptr<const EmbeddingSource::Claim> claim(const std::shared_ptr<const InputImage>& image);

  // Waits for the oldest claim that is not met, and for room. Null once a stop is requested. The caller
  // allocates the entry's memory, and then calls `finish`.
  Entry* begin_next(const std::stop_token& stop);
  void finish(Entry& entry, bool is_made);

 private:
  class EntryClaim;
  using Entries = std::list<Entry>;

  void release(Entries::iterator entry);
  bool make_room(const Entry& entry, Entries& evicted);

  const uint64_t budget_bytes_;
  const int width_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  Entries entries_;  // By their last use, or by their first claim until they are made.
  uint64_t used_bytes_ = 0;
};

}  // namespace stoker
