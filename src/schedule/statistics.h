#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/ids.h"
#include "base/sampling.h"
#include "step/mover.h"
#include "step/stage.h"

namespace stoker {

struct TierStatistics {
  PerKind<int> capacity{};  // RAM's grows as it is pinned; the disk has none until it is open.
  PerKind<int> filled{};    // In the pool, the entries of running requests too.
  uint64_t hit_tokens = 0;  // These two since the start.
  uint64_t hit_snapshots = 0;
};

// Of speculative decoding, since the start. A draft is one sequence's guesses in one step.
struct DraftStatistics {
  uint64_t drafts = 0;
  uint64_t guesses = 0;
  uint64_t accepted = 0;
  std::array<uint64_t, kMostGuesses> accepted_at{};  // By the place in the draft.
  int deepest = 0;

  void count(int guessed, int right) {
    ++drafts;
    guesses += guessed;
    accepted += right;
    for (int place = 0; place < right; ++place) ++accepted_at[place];
    deepest = std::max(deepest, guessed);
  }
};

struct EngineStatistics {
  int running = 0;
  int waiting = 0;  // Preempted requests included.
  int page_tokens = kPageTokens;
  PerKind<int>
      held{};  // Of the pool, by running requests. Its other entries are empty or hold cached prefixes.
  PerKind<uint64_t> entry_bytes{};
  PerTier<TierStatistics> tiers{};

  // Of a progressive start.
  int load_stage = kWholeStage;
  int fetched_stage = kWholeStage;
  bool is_catching_up = false;  // Pages of an earlier stage are left.
  uint64_t residual_bytes = 0;  // Of the inputs that repairs start from.
  uint64_t repaired_tokens = 0;

  // Totals since the start. A prompt counts once, when it has been read.
  uint64_t steps = 0;
  uint64_t prompt_tokens = 0;  // Cached ones included.
  uint64_t generated_tokens = 0;
  uint64_t prefix_queries = 0;  // Tokens.
  uint64_t prefix_hits = 0;     // Tokens.
  uint64_t preemptions = 0;
  uint64_t encoded_images = 0;
  DraftStatistics drafts;

  // The size of the larger pool of pages. That is the one for full attention, if the model has such layers.
  int pages() const {
    const PerKind<int>& pool = tiers[Tier::kPool].capacity;
    return std::max(pool[EntryKind::kPage], pool[EntryKind::kWindowPage]);
  }

  // The part of the fuller pool of pages that running requests hold.
  double kv_usage() const {
    const auto usage = [&](EntryKind kind) {
      return static_cast<double>(held[kind]) / std::max(tiers[Tier::kPool].capacity[kind], 1);
    };
    return std::max(usage(EntryKind::kPage), usage(EntryKind::kWindowPage));
  }
};

}  // namespace stoker
