#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/worker_pool.h"
#include "device/device.h"
#include "state/tiers/disk_tier.h"
#include "state/tiers/page_pools.h"
#include "state/tiers/ram_budget.h"
#include "step/mover.h"

namespace stoker {

class StateCache;
class Tiers;

// The size of the RAM tier.
struct RamTierSize {
  PerKind<uint64_t> entry_bytes;  // 0 for the kinds that the model lacks.
  PerKind<int> entries;
  bool is_buffer = false;  // See TierLimits.
};

// Holds the RAM and disk tiers of the pools. Each route has a thread, so a fetch never queues behind writes.
class TierMover final : public Mover {
 public:
  // `disk` may be null. The devices must outlive this.
  TierMover(const PerKind<PagePools>& pools, const RamTierSize& ram, std::unique_ptr<DiskTier> disk);
  ~TierMover() override;

  // Call this before all else. Pins RAM and opens the disk in the background. `on_completion` is called on
  // any thread. With a budget, the RAM tier starts small, and takes and gives back RAM as `balance` finds.
  void open(std::function<void()> on_completion, std::shared_ptr<RamBudget> budget = nullptr);

  // Between steps: brings the cache in line with what other models have taken of the tiers, or left.
  void balance(StateCache& cache);

  const PerKind<TierLimits>& limits() const override { return limits_; }
  void start(EntryKind kind, Transfer transfer) override;
  PerKind<Completions> poll() override;
  void await_saves(EntryKind kind, uint64_t count) override;

  // Removes a tenant's files once the writes so far have ended, and then keeps or breaks the promise.
  void clear_disk(TenantId tenant, std::promise<void> cleared);

 private:
  // RAM is pinned piece by piece, so that the first pages serve while the last are still being prepared.
  struct Slab {
    Buffer memory;
    Pin pin;
  };

  // The RAM of one kind of entry, and the queues that copy between it and the pool.
  struct Store {
    std::byte* at(PageId id) const {
      return slabs[id / slab_entries].memory.get() + id % slab_entries * entry_bytes;
    }

    size_t slab_bytes() const { return slab_entries * entry_bytes; }

    size_t entry_bytes = 0;
    int slab_entries = 0;
    int most_entries = 0;
    int ordered_slabs = 0;  // Pinned, or about to be.
    int taken_slabs = 0;    // From the budget. Some may wait for another model to give way.
    std::vector<Slab> slabs;
    std::unique_ptr<CopyQueue> saves;
    std::unique_ptr<CopyQueue> restores;
  };

  void join(std::shared_ptr<RamBudget> budget);
  void grow(EntryKind kind, Tiers& tiers);
  void give_way(StateCache& cache);

  void pin_first_slabs(const PerKind<int>& slabs);
  void pin_next_slab(EntryKind kind);
  void run(EntryKind kind, Transfer& transfer);
  void write(EntryKind kind, Move& move);
  void notify(const std::function<void()>& change);

  const Device& device_;
  PerKind<TierLimits> limits_{};
  PerKind<Store> stores_;
  std::unique_ptr<DiskTier> disk_;
  bool is_buffer_;
  std::function<void()> on_completion_;
  std::optional<RamBudget::Account> account_;
  std::atomic<bool> can_pin_ = true;

  std::mutex mutex_;  // Guards this group.
  std::condition_variable changed_;
  PerKind<Completions> completions_;
  PerKind<uint64_t> finished_saves_{};
  bool has_tried_pinning_ = false;
  std::exception_ptr failure_;

  std::stop_source stop_;
  WorkerPool pinner_{1};
  PerRoute<WorkerPool> threads_{{WorkerPool(1), WorkerPool(1), WorkerPool(1), WorkerPool(1)}};
};

}  // namespace stoker
