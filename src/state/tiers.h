#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <vector>

#include "state/pace.h"
#include "state/page_pool.h"
#include "state/prefix_keys.h"
#include "step/mover.h"

namespace stoker {

// A sequence's next pages on their way to the pool. Each is first staged: held in RAM, or read into it.
struct Fetch {
  struct Staged {
    PageId ram_page;  // Held, and perhaps still arriving.
    Tier source;
  };

  std::deque<Staged> staged;
  bool is_waiting = false;  // The next page is not staged yet, and waiting for it beats computing it.
  int pages_spared = 1;     // How many pages of tokens each fetched entry saves computing.
};

// The pool, RAM and the disk behind one index. Decides which pages move between them, and plans the
// transfers. A transfer's destination can be found from the moment that it is planned, marked as arriving.
class Tiers {
 public:
  // `step_pages` is about the most that one step takes.
  Tiers(int pool_pages, int step_pages, const TierLimits& limits);
  Tiers(const Tiers&) = delete;
  Tiers& operator=(const Tiers&) = delete;

  const PagePool& operator[](Tier tier) const;
  PagePool& pool() { return pool_; }
  bool contains(const Digest& key) const { return index_.contains(key); }

  // An entry has the same priority in all tiers. Setting it counts as a use.
  int priority(const Digest& key) const;
  void set_priority(const Digest& key, int priority);

  // While the tiers are closed, nothing leaves the pool and nobody waits for the disk. The mover must not be
  // polled meanwhile.
  void set_closed(bool is_closed) { is_closed_ = is_closed; }
  bool is_closed() const { return is_closed_; }

  // For a step to write, which must first let `awaited_saves` finish.
  PageId take_pool_page();
  void release_pool_page(PageId page);  // One that will never be saved can be taken again at once.
  uint64_t awaited_saves() const { return awaited_saves_; }
  bool is_saving_next_taken() const { return pool_.next_taken().last_save > finished_count_[Route::kSave]; }

  // Whether a prompt had better wait until the disk has been opened.
  bool is_disk_awaited() const { return limits_.compute_is_slow && is_opening_disk(); }

  // Whether a cached page of the pool would be saved soon, if it were not taken now.
  bool can_save_soon() const;

  // Brings the pages of `keys` from `first` up to `end` towards the pool. True if the first can be restored
  // now; `needs_page` is false if the caller is about to free one for it.
  bool stage(Fetch& fetch, const PrefixKeys& keys, int first, int end, bool needs_page);

  // Both hold a page of the pool for the fetch's next key: a new one to be restored, or `page`, which has it.
  PageId restore_next(Fetch& fetch);
  PageId share_next(Fetch& fetch, PageId page);
  void abandon(Fetch& fetch);

  // Copies the next pages to be evicted to the tier below, so that at least `reserved_pages` are ready to
  // take.
  void write_ahead(int reserved_pages);

  // The planned transfers. They may start once all steps but the one last scheduled have ended.
  std::vector<Transfer> take_transfers();
  void receive(const Completions& completions);
  bool expects_completions() const;

  // For tiers that are shared with other models. RAM that can still grow evicts nothing.
  void set_ram_can_grow(bool can_grow) { ram_can_grow_ = can_grow; }
  std::optional<std::vector<PagePool::Relocation>> shrink_ram(int pages) { return ram_.shrink_to(pages); }
  void forget_on_disk(const Digest& key);  // Its file has made way.

  // Measures computing, to be weighed against fetching.
  void count_computed(int tokens, Seconds took);

  // From now on all cached pages are written ahead, as far as the disk holds them.
  void begin_flush();

  // Removes an entry from every tier, its file included. Those who hold it keep it.
  void discard(const Digest& key);

  // The disk's files are the caller's to remove, after the transfers that have been taken.
  void forget_all(TenantId owner);

 private:
  uint64_t open_transfers(Route route) const { return planned_count_[route] - finished_count_[route]; }
  bool has_open_transfers() const;
  bool is_opening_disk() const { return !is_closed_ && disk_.capacity() < limits_.disk_pages; }
  bool has_ram_room() const;
  bool beats_computing(Route route, const Fetch& fetch);
  bool extend(Fetch& fetch, const PrefixKeys& keys, int first, int end);

  void save_ahead(int reserved_pages);
  void write_ram_ahead();
  PageId plan(Route route, const Digest& key, std::optional<PageId> from);
  void add_move(Route route, const Move& move);
  void finish(Route route, const Move& move);
  void open_disk(const DiskContent& content);

  TierLimits limits_;
  int least_lead_;
  int pool_lead_;  // How many pages of the pool, and of RAM, are kept clean ahead of need.
  int ram_lead_;
  bool is_closed_ = false;
  bool is_flushing_ = false;
  bool ram_can_grow_ = false;
  std::set<TenantId> forgotten_on_disk_;  // A disk that opens late may still report their files.

  PrefixIndex index_;
  PagePool pool_;
  PagePool ram_;
  PagePool disk_;

  std::vector<Transfer> planned_;
  PerRoute<uint64_t> planned_count_{};
  PerRoute<uint64_t> finished_count_{};
  int pages_being_written_ = 0;
  uint64_t awaited_saves_ = 0;

  Pace computing_;
  PerRoute<Pace> moving_{};
};

}  // namespace stoker
