#include "state/tiers.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace stoker {
namespace {

// Enough queued transfers that the disk does not idle between two steps.
constexpr int kDiskQueueDepth = 4;

// Smaller steps mostly measure the reading of weights, and would make computing look slow.
constexpr int kLeastMeasuredTokens = 4 * kPageTokens;

// Entries of lower priority never leave the pool, or the snapshots of each prompt would flood the bus.
constexpr int kLeastSavedPriority = -1;

}  // namespace

// A page that is written ahead takes room in two tiers, so the leads are no longer than bursts need.
Tiers::Tiers(int pool_pages, int step_pages, const TierLimits& limits)
    : limits_(limits),
      least_lead_(2 * step_pages),
      pool_lead_(std::max(least_lead_, std::min(pool_pages / 2, limits.ram_pages / 4))),
      ram_lead_(std::max(pool_lead_, 2 * kDiskQueueDepth * limits.transfer_pages)),
      pool_(index_, Tier::kPool, pool_pages),
      ram_(index_, Tier::kRam, 0),
      disk_(index_, Tier::kDisk, 0) {}

const PagePool& Tiers::operator[](Tier tier) const {
  if (tier == Tier::kPool) return pool_;
  return tier == Tier::kRam ? ram_ : disk_;
}

int Tiers::priority(const Digest& key) const {
  for (const Tier tier : kTiers) {
    if (const auto page = index_.find(key, tier)) return (*this)[tier][*page].priority;
  }
  return 0;
}

void Tiers::set_priority(const Digest& key, int priority) {
  for (PagePool* tier : {&pool_, &ram_, &disk_}) {
    const auto page = tier->find(key);
    if (!page) continue;
    tier->hold(*page);
    tier->set_priority(*page, priority);
    tier->release(*page);
  }
}

PageId Tiers::take_pool_page() {
  awaited_saves_ = std::max(awaited_saves_, pool_.next_taken().last_save);
  return pool_.take();
}

void Tiers::release_pool_page(PageId page) {
  pool_.release(page, pool_[page].priority < kLeastSavedPriority);
}

bool Tiers::can_save_soon() const {
  if (has_ram_room() || open_transfers(Route::kSave) + open_transfers(Route::kRestore) > 0) return true;
  const bool is_about_to_write = ram_.dirty_count() > 0 && disk_.capacity() > 0;
  return limits_.compute_is_slow && (has_open_transfers() || is_about_to_write);
}

// With a disk below it, RAM gives up only what has been written.
bool Tiers::has_ram_room() const {
  return ram_.ready_count() + (limits_.disk_pages == 0 && !ram_can_grow_ ? ram_.dirty_count() : 0) > 0;
}

bool Tiers::stage(Fetch& fetch, const PrefixKeys& keys, int first, int end, bool needs_page) {
  const bool expects_more = extend(fetch, keys, first, end);
  if (fetch.staged.empty()) {
    fetch.is_waiting = expects_more;
    return false;
  }
  const PagePool::Page& next = ram_[fetch.staged.front().ram_page];
  if (!next.key) {  // It could not be read, or the cache has been reset.
    abandon(fetch);
    return false;
  }
  const auto would_lose_a_page = [&] {
    if (pool_.ready_count() + pool_.dirty_count() == 0 || is_saving_next_taken()) return true;
    return pool_.ready_count() == 0 && pool_.next_taken().priority >= kLeastSavedPriority;
  };
  fetch.is_waiting = next.is_arriving || (needs_page && would_lose_a_page() && can_save_soon());
  return !fetch.is_waiting;
}

// Returns whether a page that could not be staged now may be later.
bool Tiers::extend(Fetch& fetch, const PrefixKeys& keys, int first, int end) {
  // Half of RAM stays free for the pages that this fetch pushes out of the pool.
  const int read_ahead = std::min(kDiskQueueDepth * limits_.transfer_pages, (ram_.capacity() + 1) / 2);
  for (int i = first + static_cast<int>(fetch.staged.size()); i < end; ++i) {
    if (const auto in_ram = ram_.find(keys[i])) {
      if (!beats_computing(Route::kRestore, fetch)) return false;
      ram_.hold(*in_ram);
      fetch.staged.push_back({*in_ram, Tier::kRam});
    } else if (const auto on_disk = disk_.find(keys[i])) {
      if (read_ahead == 0 || !beats_computing(Route::kRead, fetch)) return false;
      if (std::ssize(fetch.staged) >= read_ahead || !has_ram_room() || disk_[*on_disk].is_arriving)
        return true;
      disk_.hold(*on_disk);
      const PageId page = plan(Route::kRead, keys[i], on_disk);
      ram_.hold(page);
      fetch.staged.push_back({page, Tier::kDisk});
    } else {
      return is_disk_awaited();
    }
  }
  return false;
}

// A route that has not been measured yet gets a try.
bool Tiers::beats_computing(Route route, const Fetch& fetch) {
  const auto moving = moving_[route].per_page();
  const auto computing = computing_.per_page();
  if (!moving || !computing || *moving < *computing * fetch.pages_spared) return true;
  if (fetch.staged.empty()) moving_[route].fade();
  return false;
}

PageId Tiers::restore_next(Fetch& fetch) {
  const PageId from = fetch.staged.front().ram_page;
  fetch.staged.pop_front();  // Its hold goes to the transfer.
  const PageId page = plan(Route::kRestore, *ram_[from].key, from);
  pool_.hold(page);
  return page;
}

PageId Tiers::share_next(Fetch& fetch, PageId page) {
  pool_.hold(page);
  if (!fetch.staged.empty()) {
    ram_.release(fetch.staged.front().ram_page);
    fetch.staged.pop_front();
  }
  return page;
}

void Tiers::abandon(Fetch& fetch) {
  for (const Fetch::Staged& staged : std::views::reverse(fetch.staged)) ram_.release(staged.ram_page);
  fetch.staged.clear();
  fetch.is_waiting = false;
}

void Tiers::write_ahead(int reserved_pages) {
  write_ram_ahead();
  save_ahead(reserved_pages);
}

// A page that has a copy already is refreshed in its turn, so that each tier evicts in the pool's order: from
// a sequence's end backwards.
void Tiers::save_ahead(int reserved_pages) {
  const bool is_for_disk = is_flushing_ || limits_.ram_is_buffer;
  // Somebody waits for a restore, and saves would take half of its bandwidth.
  const int lead = open_transfers(Route::kRestore) > 0 ? least_lead_ : pool_lead_;
  while (pool_.dirty_count() > 0 && (is_for_disk || pool_.ready_count() < reserved_pages + lead)) {
    const PageId page = pool_.oldest_dirty();
    const Digest& key = *pool_[page].key;
    if (pool_[page].priority < kLeastSavedPriority) {
      pool_.clean_oldest();
    } else if (is_for_disk && disk_.find(key)) {
      if (open_transfers(Route::kSave) > 0 || ram_.dirty_count() > 0) return;
      plan(Route::kWrite, key, std::nullopt);
      pool_.clean_oldest();
    } else if (ram_.find(key)) {
      plan(Route::kSave, key, std::nullopt);
      pool_.clean_oldest();
    } else if (has_ram_room()) {
      plan(Route::kSave, key, page);
      pool_.clean_oldest(planned_count_[Route::kSave]);
    } else {
      return;
    }
  }
}

void Tiers::write_ram_ahead() {
  while (ram_.dirty_count() > 0 && disk_.held_count() < disk_.capacity() &&
         pages_being_written_ < kDiskQueueDepth * limits_.transfer_pages &&
         (is_flushing_ || limits_.ram_is_buffer || ram_.ready_count() + pages_being_written_ < ram_lead_)) {
    const PageId page = ram_.oldest_dirty();
    ram_.hold(page);
    plan(Route::kWrite, *ram_[page].key, page);
  }
}

// Returns the destination, which the transfer holds. It also takes over the caller's hold on the source,
// unless that is in the pool: there a hold would keep room from running requests.
PageId Tiers::plan(Route route, const Digest& key, std::optional<PageId> from) {
  PagePool& destination = route == Route::kRestore ? pool_ : route == Route::kWrite ? disk_ : ram_;
  Move move{.key = key, .from = from};
  if (const auto copy = destination.find(key)) {
    move.to = *copy;
    move.is_refresh = true;
    destination.hold(move.to);
  } else {
    move.replaced = destination.next_taken().key;
    move.to = destination.take();
    destination.publish(move.to, move.key, priority(move.key));
    destination.set_arriving(move.to, true);
  }
  add_move(route, move);
  return move.to;
}

void Tiers::add_move(Route route, const Move& move) {
  if (route == Route::kWrite) ++pages_being_written_;
  const auto last = std::ranges::find(planned_.rbegin(), planned_.rend(), route, &Transfer::route);
  if (last != planned_.rend() && std::ssize(last->moves) < limits_.transfer_pages) {
    last->moves.push_back(move);
  } else {
    planned_.push_back({route, {move}});
    ++planned_count_[route];
  }
}

std::vector<Transfer> Tiers::take_transfers() { return std::exchange(planned_, {}); }

void Tiers::receive(const Completions& completions) {
  ram_.grow_to(completions.usable_ram_pages);
  if (completions.found_on_disk) open_disk(*completions.found_on_disk);
  for (const auto& [route, moves, took] : completions.finished) {
    ++finished_count_[route];
    if (std::ranges::none_of(moves, &Move::failed)) moving_[route].add(std::ssize(moves), took);
    // Pages go down from a sequence's end, and come up from its start. The start must be released last.
    const bool goes_down = route == Route::kSave || route == Route::kWrite;
    for (size_t i = 0; i < moves.size(); ++i) finish(route, moves[goes_down ? i : moves.size() - 1 - i]);
  }
}

void Tiers::finish(Route route, const Move& move) {
  const auto arrive = [&](PagePool& destination) {
    if (!move.is_refresh) destination.set_arriving(move.to, false);
    if (move.failed) destination.forget(move.to);
    destination.release(move.to);
  };
  switch (route) {
    case Route::kSave: return arrive(ram_);
    case Route::kRestore:
      // Saving it again later costs less than the room that two copies take.
      ram_.forget(*move.from);
      ram_.release(*move.from);
      return arrive(pool_);
    case Route::kWrite:
      --pages_being_written_;
      if (move.from) ram_.release(*move.from, true);
      return arrive(disk_);
    case Route::kRead:
      if (move.failed) disk_.forget(*move.from);
      disk_.release(*move.from);
      return arrive(ram_);
  }
}

void Tiers::open_disk(const DiskContent& content) {
  limits_.disk_pages = content.capacity;
  disk_.grow_to(content.capacity);
  for (const Digest& key : content.keys) {
    if (std::ranges::any_of(forgotten_on_disk_, [&](TenantId owner) { return owns_entry(owner, key); }))
      continue;
    const PageId page = disk_.take();
    disk_.publish(page, key);
    disk_.release(page);
  }
}

void Tiers::forget_on_disk(const Digest& key) {
  if (const auto page = disk_.find(key)) disk_.forget(*page);
}

bool Tiers::has_open_transfers() const { return planned_count_.values != finished_count_.values; }

bool Tiers::expects_completions() const { return has_open_transfers() || is_opening_disk(); }

void Tiers::count_computed(int tokens, Seconds took) {
  if (tokens >= kLeastMeasuredTokens) computing_.add(static_cast<double>(tokens) / kPageTokens, took);
}

void Tiers::begin_flush() {
  if (limits_.disk_pages == 0) return;
  is_flushing_ = true;
  // The oldest would only be overwritten by the newest.
  while (ram_.dirty_count() + pool_.dirty_count() > limits_.disk_pages) {
    (ram_.dirty_count() > 0 ? ram_ : pool_).clean_oldest();
  }
}

void Tiers::discard(const Digest& key) {
  if (const auto on_disk = disk_.find(key)) {
    disk_.hold(*on_disk);  // Until the file is gone, which is after any write of it that has been planned.
    add_move(Route::kWrite, {.key = key, .to = *on_disk, .replaced = key});
  }
  for (PagePool* tier : {&pool_, &ram_, &disk_}) {
    if (const auto page = tier->find(key)) tier->forget(*page);
  }
}

void Tiers::forget_all(TenantId owner) {
  forgotten_on_disk_.insert(owner);
  for (PagePool* tier : {&pool_, &ram_, &disk_}) tier->forget_all(owner);
}

}  // namespace stoker
