#include "plan/kv_pools.h"

#include <algorithm>
#include <limits>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "plan/planner.h"
#include "step/window.h"

namespace stoker::planning {
namespace {

constexpr int kMostPages = std::numeric_limits<PageId>::max();

// A prompt is read in steps no larger than the window pool has room for beside the window.
constexpr int kUsefulStepTokens = 512;

// The window pool need not exceed this many windows for each sequence: its own, and those of cached prefixes.
constexpr uint64_t kWindowsPerSequence = 4;

// Until the context that the user asked for fits, steps get only this fraction of the other pool's bytes, and
// no more than kUsefulStepTokens need.
constexpr uint64_t kStepShareDivisor = 8;

}  // namespace

// Short conversations need as many window pages as others, and long ones far fewer. Giving both pools the
// same number of bytes wastes at most half on either kind of traffic.
uint64_t KvPools::window_pages(uint64_t pages) const {
  if (model_.window_page_bytes == 0) return 0;
  if (has_only_windows()) return pages;
  const uint64_t one_window = pages_of_window(model_.window);
  const uint64_t context =
      std::min<uint64_t>(pages, divide_up(options_.max_model_len.value_or(0), kPageTokens));
  const uint64_t for_steps = std::min<uint64_t>(context / kStepShareDivisor * model_.page_bytes,
                                                kUsefulStepTokens / kPageTokens * model_.window_page_bytes);
  const uint64_t share = for_steps + (pages - context) * model_.page_bytes;
  uint64_t wanted = one_window + share / model_.window_page_bytes;
  if (plan_.max_num_seqs > 0) {
    const uint64_t one_step = divide_up(plan_.max_num_batched_tokens, kPageTokens);
    wanted = std::min(wanted, kWindowsPerSequence * plan_.max_num_seqs * one_window + one_step);
  }
  return std::min(pages, wanted);
}

Needs KvPools::all_layers() const {
  return {.page_bytes = model_.page_bytes, .window_page_bytes = model_.window_page_bytes};
}

uint64_t KvPools::bytes(uint64_t pages) const { return bytes(pages, all_layers()); }

uint64_t KvPools::bytes(uint64_t pages, const Needs& layers) const {
  return full_pages(pages) * layers.page_bytes + window_pages(pages) * layers.window_page_bytes;
}

uint64_t KvPools::pages_within(uint64_t bytes) const { return pages_within(bytes, all_layers()); }

uint64_t KvPools::pages_within(uint64_t bytes, const Needs& layers) const {
  return most_that_fit(kMostPages, [&](int pages) { return this->bytes(pages, layers) <= bytes; });
}

uint64_t KvPools::least_pages(int tokens) const {
  const int pages = divide_up(tokens, kPageTokens);
  return has_only_windows() ? std::min(pages, pages_of_window(model_.window)) : pages;
}

uint64_t KvPools::useful_pages(int tokens) const {
  return std::min<uint64_t>(divide_up(tokens, kPageTokens),
                            least_pages(tokens) + kUsefulStepTokens / kPageTokens);
}

uint64_t KvPools::longest_sequence(uint64_t pages) const {
  const bool is_unbounded = bytes(1) == 0 || pages >= least_pages(model_.context_length);
  return is_unbounded ? model_.context_length : pages * kPageTokens;
}

uint64_t KvPools::tokens_in(uint64_t pages) const {
  if (bytes(1) == 0) return 0;
  if (!has_only_windows()) return pages * kPageTokens;
  return std::max(pages * kPageTokens, pages / pages_of_window(model_.window) * plan_.max_model_len);
}

}  // namespace stoker::planning
