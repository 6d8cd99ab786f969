#include "runner/ngram_prefetcher.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/arithmetic.h"

namespace stoker {
namespace {

// Each task asks for all its rows at once, so together they keep any drive's queue full.
constexpr int kPrefetchThreads = 8;
constexpr int kTokensPerTask = 64;

}  // namespace

NgramPrefetcher::NgramPrefetcher(const NgramTable& table, std::function<void()> wake)
    : reader_(table),
      history_(table.shape().tokens - 1),
      wake_(std::move(wake)),
      workers_(kPrefetchThreads) {}

std::shared_ptr<const Prefetcher::Fetch> NgramPrefetcher::start(std::span<const TokenId> tokens,
                                                                IndexRange positions, uint64_t owner) {
  auto fetch = std::make_shared<Fetch>();
  fetch->unfinished = divide_up(positions.count, kTokensPerTask);
  for (int first = positions.first; first < positions.end(); first += kTokensPerTask) {
    const IndexRange own{std::min(first, history_), std::min(kTokensPerTask, positions.end() - first)};
    const std::span<const TokenId> needed = tokens.subspan(first - own.first, own.end());
    const auto task = [this, own, kept = std::vector(needed.begin(), needed.end()),
                       weak = std::weak_ptr(fetch)] {
      const std::shared_ptr<Fetch> wanted = weak.lock();
      if (!wanted) return;
      reader_.prefetch(kept, own);
      if (--wanted->unfinished == 0) wake_();
    };
    workers_.run(task, owner);
  }
  return fetch;
}

}  // namespace stoker
