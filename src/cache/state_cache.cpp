#include "cache/state_cache.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace stoker {
namespace {

int pages_for(int tokens) { return divide_up(tokens, kPageTokens); }

// The last token may still be on the device, and its page has no key until it arrives.
int keyed_pages(const SequenceState& state, int tokens) {
  return std::min(tokens / kPageTokens, state.keys.size());
}

}  // namespace

int StateCache::estimate_match(const SequenceState& state, int limit) const {
  // Eviction goes from the tail, so what is cached of a sequence is nearly always one run from its start.
  int found = 0;
  for (int most = keyed_pages(state, limit); found < most;) {
    const int middle = (found + most) / 2;
    if (pool_.find(state.keys[middle])) {
      found = middle + 1;
    } else {
      most = middle;
    }
  }
  return found * kPageTokens;
}

bool StateCache::admit(SequenceState& state, int length, int limit, int spare_pages) {
  int needed = pages_for(length);
  for (int i = 0; i < keyed_pages(state, limit); ++i) {
    const auto page = pool_.find(state.keys[i]);
    if (!page) break;
    if (pool_.holders(*page) > 0) --needed;
  }
  if (needed + spare_pages > available_pages()) return false;
  change_reservation(state, pages_for(length));
  return true;
}

bool StateCache::reserve(SequenceState& state, int length) {
  const int missing = pages_for(length) - static_cast<int>(state.pages.size()) - state.reserved_pages;
  if (missing > available_pages()) return false;
  change_reservation(state, std::max(missing, 0));
  return true;
}

void StateCache::match(SequenceState& state, int limit) {
  for (int i = state.computed / kPageTokens; i < keyed_pages(state, limit); ++i) {
    const auto page = pool_.find(state.keys[i]);
    if (!page) break;
    pool_.hold(*page);
    if (i < std::ssize(state.pages)) {  // Another sequence has filled a page that this one had begun.
      pool_.release(state.pages[i]);
      state.pages[i] = *page;
    } else {
      change_reservation(state, -1);
      state.pages.push_back(*page);
    }
    state.computed = (i + 1) * kPageTokens;
  }
}

void StateCache::commit(SequenceState& state, int count) {
  state.computed += count;
  while (std::ssize(state.pages) < pages_for(state.computed)) {
    change_reservation(state, -1);
    state.pages.push_back(pool_.take());
  }
  for (int& i = state.published_pages; i < keyed_pages(state, state.computed); ++i) {
    pool_.publish(state.pages[i], state.keys[i]);
  }
}

void StateCache::release(SequenceState& state) {
  const int keyed = keyed_pages(state, state.computed);
  for (int i = static_cast<int>(state.pages.size()) - 1; i >= 0; --i) {
    if (i < keyed) {
      // If the page is a duplicate, its twin must outlast this sequence's later pages, which follow from it.
      pool_.publish(state.pages[i], state.keys[i]);
      const PageId twin = *pool_.find(state.keys[i]);
      pool_.hold(twin);
      pool_.release(twin);
    }
    pool_.release(state.pages[i]);
  }
  change_reservation(state, -state.reserved_pages);
  state.pages.clear();
  state.computed = 0;
  state.published_pages = 0;
}

void StateCache::change_reservation(SequenceState& state, int pages) {
  state.reserved_pages += pages;
  reserved_pages_ += pages;
  STOKER_CHECK(state.reserved_pages >= 0);
}

}  // namespace stoker
