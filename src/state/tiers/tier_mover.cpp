#include "state/tiers/tier_mover.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "device/host_memory.h"
#include "host/resources.h"

namespace stoker {
namespace {

// This much takes a millisecond or two on the bus, so that waiting for each transfer's end costs little.
constexpr size_t kTransferBytes = 64 * kMiB;
constexpr size_t kMostTransferPages = 512;

// Kernel launches stall while the driver pins memory, so it is pinned in pieces of this size.
constexpr size_t kSlabBytes = 128 * kMiB;
// Pinning starts this late, so that requests which have waited for the start are answered first.
constexpr Seconds kPinningDelay{0.25};

// The plan knows the machine's RAM, but not what other programs have taken of it.
void check_ram_is_left() {
  const Ram ram = read_ram();
  if (ram.available < ram.total / 10) fail("only {} of RAM are still available.", format_size(ram.available));
}

// A GPU if any kind of entry lies on one. A card's layers may all be of one kind.
const Device& pinning_device(const PerKind<PagePools>& pools) {
  const Device* device = nullptr;
  for (const PagePools& of_kind : pools.values) {
    if (!of_kind.is_empty() && !(device && device->is_asynchronous())) device = &of_kind.last_device();
  }
  STOKER_CHECK(device);
  return *device;
}

}  // namespace

TierMover::TierMover(const PerKind<PagePools>& pools, const RamTierSize& ram, std::unique_ptr<DiskTier> disk)
    : device_(pinning_device(pools)), disk_(std::move(disk)), is_buffer_(ram.is_buffer) {
  for (const EntryKind kind : kEntryKinds) {
    const size_t bytes = ram.entry_bytes[kind];
    if (bytes == 0) continue;
    limits_[kind] = {
        .ram_pages = ram.entries[kind],
        .disk_pages = disk_ ? disk_->capacity(kind) : 0,
        .transfer_pages = static_cast<int>(std::clamp<size_t>(kTransferBytes / bytes, 1, kMostTransferPages)),
        .ram_is_buffer = ram.is_buffer,
        .compute_is_slow = !device_.is_asynchronous()};
    const int slab_entries = static_cast<int>(divide_up(kSlabBytes, bytes));
    const int slabs = divide_up(ram.entries[kind], slab_entries);
    stores_[kind] = {.entry_bytes = bytes,
                     .slab_entries = slab_entries,
                     .most_entries = ram.entries[kind],
                     .ordered_slabs = slabs,
                     .slabs = std::vector<Slab>(slabs),
                     .saves = pools[kind].make_copy_queue(),
                     .restores = pools[kind].make_copy_queue()};
  }
}

TierMover::~TierMover() { stop_.request_stop(); }

void TierMover::open(std::function<void()> on_completion, std::shared_ptr<RamBudget> budget) {
  on_completion_ = std::move(on_completion);
  if (budget && !is_buffer_) join(std::move(budget));
  PerKind<int> slabs{};
  for (const EntryKind kind : kEntryKinds) slabs[kind] = stores_[kind].ordered_slabs;
  pinner_.run([this, slabs] { pin_first_slabs(slabs); });
  if (!disk_) return;
  threads_[Route::kWrite].run([this] {
    PerKind<DiskContent> content = disk_->open(stop_.get_token(), on_completion_);
    {  // With no RAM to read them into, these pages would be misses.
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return has_tried_pinning_; });
    }
    notify([&] {
      for (const EntryKind kind : kEntryKinds) completions_[kind].found_on_disk = std::move(content[kind]);
    });
  });
}

void TierMover::pin_first_slabs(const PerKind<int>& slabs) {
  if (device_.is_asynchronous()) {
    std::unique_lock lock(mutex_);
    std::condition_variable_any().wait_for(lock, stop_.get_token(), kPinningDelay, [] { return false; });
  }
  for (int round = 0; round < std::max(std::ranges::max(slabs.values), 1); ++round) {
    for (const EntryKind kind : kEntryKinds) {  // By turns, as no kind is of use without the others.
      if (round < slabs[kind]) pin_next_slab(kind);
    }
    notify([&] { has_tried_pinning_ = true; });
  }
}

void TierMover::pin_next_slab(EntryKind kind) {
  if (!can_pin_ || stop_.stop_requested()) return;
  PerKind<int> pinned{};
  uint64_t pinned_bytes = 0;
  for (const std::scoped_lock lock(mutex_); const EntryKind each : kEntryKinds) {
    pinned[each] = completions_[each].usable_ram_pages;
    pinned_bytes += pinned[each] * stores_[each].entry_bytes;
  }
  Store& store = stores_[kind];
  const int entries = std::min(store.slab_entries, store.most_entries - pinned[kind]);
  try {
    if (device_.is_asynchronous()) check_ram_is_left();
    Slab slab{.memory = map_memory(entries * store.entry_bytes)};
    slab.pin = device_.pin({slab.memory.get(), entries * store.entry_bytes});
    store.slabs[pinned[kind] / store.slab_entries] = std::move(slab);
    notify([&] { completions_[kind].usable_ram_pages += entries; });
  } catch (const std::exception& error) {
    log::warning("The prefix cache stays at {} of RAM: {}", format_size(pinned_bytes), error.what());
    notify([&] { can_pin_ = false; });
  }
}

void TierMover::start(EntryKind kind, Transfer transfer) {
  WorkerPool& thread = threads_[transfer.route];
  thread.run([this, kind, transfer = std::move(transfer)]() mutable {
    try {
      const auto start = std::chrono::steady_clock::now();
      run(kind, transfer);
      transfer.took = std::chrono::steady_clock::now() - start;
    } catch (...) {
      return notify([&] { failure_ = std::current_exception(); });
    }
    notify([&] {
      if (transfer.route == Route::kSave) ++finished_saves_[kind];
      completions_[kind].finished.push_back(std::move(transfer));
    });
  });
}

void TierMover::run(EntryKind kind, Transfer& transfer) {
  const Store& store = stores_[kind];
  std::vector<PageCopy> copies;
  switch (transfer.route) {
    case Route::kSave:
      for (const Move& move : transfer.moves) {
        if (!move.is_refresh) copies.push_back({*move.from, store.at(move.to)});
      }
      store.saves->download(copies);
      return store.saves->wait();
    case Route::kRestore:
      for (const Move& move : transfer.moves) copies.push_back({move.to, store.at(*move.from)});
      store.restores->upload(copies);
      return store.restores->wait();
    case Route::kWrite:
      for (Move& move : transfer.moves) write(kind, move);
      return;
    case Route::kRead:
      for (const Move& move : transfer.moves) disk_->read_ahead(kind, move.key);
      for (Move& move : transfer.moves) move.failed = !disk_->read(kind, move.key, store.at(move.to));
      return;
  }
}

void TierMover::write(EntryKind kind, Move& move) {
  if (move.replaced) disk_->remove(kind, *move.replaced);
  if (move.is_refresh && disk_->refresh(kind, move.key)) return;
  move.failed = !move.from || !disk_->write(kind, move.key, stores_[kind].at(*move.from));
}

void TierMover::notify(const std::function<void()>& change) {
  {
    const std::scoped_lock lock(mutex_);
    change();
  }
  changed_.notify_all();
  on_completion_();
}

PerKind<Completions> TierMover::poll() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  PerKind<Completions> completions = std::exchange(completions_, {});
  for (const EntryKind kind : kEntryKinds)
    completions_[kind].usable_ram_pages = completions[kind].usable_ram_pages;
  return completions;
}

void TierMover::await_saves(EntryKind kind, uint64_t count) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_saves_[kind] >= count || failure_; });
  if (failure_) std::rethrow_exception(failure_);
}

void TierMover::clear_disk(TenantId tenant, std::promise<void> cleared) {
  if (!disk_) return cleared.set_value();
  threads_[Route::kWrite].run(
      [this, tenant, promise = std::make_shared<std::promise<void>>(std::move(cleared))] {
        try {
          disk_->clear(tenant);
          promise->set_value();
        } catch (const Error&) {
          promise->set_exception(std::current_exception());
        }
      });
}

}  // namespace stoker
