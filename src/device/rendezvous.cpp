#include "device/rendezvous.h"

#include <thread>

#include "base/error.h"

namespace stoker {
namespace {

// Ranks run the same code, so they mostly come within less time than it takes to wake a thread.
constexpr std::chrono::microseconds kTimeBeforeSleep{200};

}  // namespace

void Rendezvous::meet() {
  std::unique_lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  const uint64_t meeting = meetings_;
  if (++waiting_ == ranks_) {
    waiting_ = 0;
    ++meetings_;
    changed_.notify_all();
    return;
  }
  lock.unlock();
  const auto start = std::chrono::steady_clock::now();
  while (std::chrono::steady_clock::now() < start + kTimeBeforeSleep) {
    if (meetings_ != meeting) return;
    std::this_thread::yield();
  }
  lock.lock();
  if (!changed_.wait_until(lock, start + limit_, [&] { return meetings_ != meeting || failure_; })) {
    failure_ = "one of the devices that share the model has stopped answering.";
    changed_.notify_all();
  }
  if (meetings_ == meeting) throw Error(*failure_);
}

void Rendezvous::abandon(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = reason;
  changed_.notify_all();
}

}  // namespace stoker
