#pragma once

#include <functional>

#include "base/worker_pool.h"
#include "blocks/ngram_table.h"
#include "step/prefetcher.h"

namespace stoker {

// Reads a prompt's rows of an n-gram table into the page cache, so that no step waits for the disk.
class NgramPrefetcher final : public Prefetcher {
 public:
  // `wake` is called from other threads, for as long as this lives.
  NgramPrefetcher(const NgramTable& table, std::function<void()> wake);

  std::shared_ptr<const Fetch> start(std::span<const TokenId> tokens, IndexRange positions,
                                     uint64_t owner) override;

 private:
  NgramTable::Reader reader_;
  int history_;  // The tokens before a position that its rows depend on.
  std::function<void()> wake_;
  WorkerPool workers_;
};

}  // namespace stoker
