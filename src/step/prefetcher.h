#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "base/ids.h"
#include "base/index_range.h"

namespace stoker {

// Brings what the layers will read for some tokens from a disk into RAM, beside the steps.
class Prefetcher {
 public:
  struct Fetch {
    std::atomic<int> unfinished = 0;  // It is done at 0.
  };

  virtual ~Prefetcher() = default;

  // Returns at once, and wakes the engine when it is done. `tokens` are a whole sequence's. Owners take
  // turns. Dropping the result cancels what is left.
  virtual std::shared_ptr<const Fetch> start(std::span<const TokenId> tokens, IndexRange positions,
                                             uint64_t owner) = 0;
};

}  // namespace stoker
