#include "execute/tiers/tier_mover.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "device/cpu/memory.h"
#include "host/resources.h"

namespace stoker {
namespace {

// A millisecond or two on the bus, against which the wait for each transfer's end does not count.
constexpr size_t kTransferBytes = 64 * kMiB;
constexpr size_t kMostTransferPages = 512;

// The driver holds up launches while it pins one.
constexpr size_t kSlabBytes = 128 * kMiB;
// So the requests that have waited for the start go first.
constexpr Seconds kPinningDelay{0.25};

// The plan knows the machine's RAM, but not what other programs have taken of it.
void check_ram_is_left() {
  const Ram ram = read_ram();
  if (ram.available < ram.total / 10) fail("only {} of RAM are still available.", format_size(ram.available));
}

}  // namespace

TierMover::TierMover(const PagePools& pools, const Plan& plan, std::unique_ptr<DiskTier> disk)
    : device_(pools.last_device()),
      page_bytes_(plan.page_bytes),
      limits_{.ram_pages = static_cast<int>(plan.cache_ram_bytes / page_bytes_),
              .disk_pages = disk ? disk->capacity() : 0,
              .transfer_pages =
                  static_cast<int>(std::clamp<size_t>(kTransferBytes / page_bytes_, 1, kMostTransferPages)),
              .ram_is_buffer = plan.cache_ram_is_buffer,
              .compute_is_slow = !device_.is_asynchronous()},
      slab_pages_(static_cast<int>(divide_up(kSlabBytes, page_bytes_))),
      slabs_(divide_up<size_t>(limits_.ram_pages, slab_pages_)),
      saves_(pools.make_copy_queue()),
      restores_(pools.make_copy_queue()),
      disk_(std::move(disk)) {}

TierMover::~TierMover() { stop_.request_stop(); }

void TierMover::open(std::function<void()> on_news) {
  on_news_ = std::move(on_news);
  pinner_ = std::jthread([this] { pin_ram(stop_.get_token()); });
  if (!disk_) return;
  threads_[Route::kWrite].run([this] {
    std::vector<Digest> keys = disk_->open(stop_.get_token());
    {  // With no RAM to read them into, these pages would be misses.
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return has_tried_pinning_; });
    }
    tell([&] { news_.found_on_disk = std::move(keys); });
  });
}

void TierMover::pin_ram(const std::stop_token& stop) {
  if (device_.is_asynchronous()) {
    std::unique_lock lock(mutex_);
    std::condition_variable_any().wait_for(lock, stop, kPinningDelay, [] { return false; });
  }
  int pinned = 0;
  try {
    for (Slab& slab : slabs_) {
      if (stop.stop_requested()) break;
      const int pages = std::min(slab_pages_, limits_.ram_pages - pinned);
      if (device_.is_asynchronous()) check_ram_is_left();
      slab.memory = cpu::map_memory(pages * page_bytes_);
      slab.pin = device_.pin({slab.memory.get(), pages * page_bytes_});
      pinned += pages;
      tell([&] {
        news_.usable_ram_pages = pinned;
        has_tried_pinning_ = true;
      });
    }
  } catch (const std::exception& error) {
    log::warning("The prefix cache stays at {} of RAM: {}", format_size(pinned * page_bytes_), error.what());
  }
  tell([&] { has_tried_pinning_ = true; });
}

std::byte* TierMover::ram_page(PageId page) const {
  return slabs_[page / slab_pages_].memory.get() + page % slab_pages_ * page_bytes_;
}

void TierMover::start(Transfer transfer) {
  WorkerPool& thread = threads_[transfer.route];
  thread.run([this, transfer = std::move(transfer)]() mutable {
    try {
      const auto start = std::chrono::steady_clock::now();
      run(transfer);
      transfer.took = std::chrono::steady_clock::now() - start;
    } catch (...) {
      return tell([&] { failure_ = std::current_exception(); });
    }
    tell([&] {
      if (transfer.route == Route::kSave) ++finished_saves_;
      news_.finished.push_back(std::move(transfer));
    });
  });
}

void TierMover::run(Transfer& transfer) {
  std::vector<PageCopy> copies;
  switch (transfer.route) {
    case Route::kSave:
      for (const Move& move : transfer.moves) {
        if (!move.is_refresh) copies.push_back({*move.from, ram_page(move.to)});
      }
      saves_->download(copies);
      return saves_->wait();
    case Route::kRestore:
      for (const Move& move : transfer.moves) copies.push_back({move.to, ram_page(*move.from)});
      restores_->upload(copies);
      return restores_->wait();
    case Route::kWrite:
      for (Move& move : transfer.moves) write(move);
      return;
    case Route::kRead:
      for (const Move& move : transfer.moves) disk_->read_ahead(move.key);
      for (Move& move : transfer.moves) move.failed = !disk_->read(move.key, ram_page(move.to));
      return;
  }
}

void TierMover::write(Move& move) {
  if (move.replaced) disk_->remove(*move.replaced);
  if (move.is_refresh && disk_->refresh(move.key)) return;
  move.failed = !move.from || !disk_->write(move.key, ram_page(*move.from));
}

void TierMover::tell(const std::function<void()>& change) {
  {
    const std::scoped_lock lock(mutex_);
    change();
  }
  changed_.notify_all();
  on_news_();
}

MoverNews TierMover::poll() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  return std::exchange(news_, {.usable_ram_pages = news_.usable_ram_pages});
}

void TierMover::await_saves(uint64_t count) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_saves_ >= count || failure_; });
  if (failure_) std::rethrow_exception(failure_);
}

void TierMover::clear_disk(std::promise<void> cleared) {
  if (!disk_) return cleared.set_value();
  threads_[Route::kWrite].run([this, promise = std::make_shared<std::promise<void>>(std::move(cleared))] {
    try {
      disk_->clear();
      promise->set_value();
    } catch (const Error&) {
      promise->set_exception(std::current_exception());
    }
  });
}

}  // namespace stoker
