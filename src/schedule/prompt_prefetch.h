#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <span>

#include "step/prefetcher.h"

namespace stoker {

// Keeps a Prefetcher a little ahead of one sequence's prompt. A longer lead could push its own pages out of
// RAM.
class PromptPrefetch {
 public:
  // Whether a chunk's tokens have been fetched. No chunk has more than `step_tokens`.
  bool is_ready(Prefetcher& prefetcher, std::span<const TokenId> tokens, IndexRange chunk, int step_tokens,
                uint64_t owner) {
    const int length = static_cast<int>(tokens.size());
    // A preemption takes the sequence back, and the prefix cache takes it forward.
    if (chunk.first < start_ || chunk.first > requested_) {
      under_way_.clear();
      fetched_ = requested_ = chunk.first;
    }
    start_ = chunk.first;
    while (requested_ < std::min(length, start_ + 2 * step_tokens)) {
      const IndexRange next{requested_, std::min(step_tokens, length - requested_)};
      requested_ = next.end();
      under_way_.push_back({prefetcher.start(tokens, next, owner), requested_});
    }
    for (; !under_way_.empty() && under_way_.front().fetch->unfinished == 0; under_way_.pop_front())
      fetched_ = under_way_.front().end;
    return fetched_ >= std::min(chunk.end(), length);
  }

 private:
  struct Piece {
    std::shared_ptr<const Prefetcher::Fetch> fetch;
    int end;
  };

  // Positions.
  int start_ = 0;
  int fetched_ = 0;
  int requested_ = 0;
  std::deque<Piece> under_way_;
};

}  // namespace stoker
