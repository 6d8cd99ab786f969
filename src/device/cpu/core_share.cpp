#include "device/cpu/core_share.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <vector>

namespace stoker::cpu {
namespace {

using ShareClock = std::chrono::steady_clock;

// Longer than the gap between two steps of an engine.
constexpr std::chrono::milliseconds kBusyAfterLoop{1};

struct LoopStarter;

struct LoopStarters {
  std::mutex mutex;
  std::vector<const LoopStarter*> all;
};

// Never destroyed, since a thread may end after `main` has.
LoopStarters& loop_starters() {
  static auto* const starters = new LoopStarters;
  return *starters;
}

struct LoopStarter {
  LoopStarter() {
    const std::scoped_lock lock(loop_starters().mutex);
    loop_starters().all.push_back(this);
  }
  LoopStarter(const LoopStarter&) = delete;
  ~LoopStarter() {
    const std::scoped_lock lock(loop_starters().mutex);
    std::erase(loop_starters().all, this);
  }

  int wanted_threads = 0;  // Guarded by the mutex.
  std::atomic<ShareClock::time_point> busy_until{};
};

LoopStarter& this_loop_starter() {
  thread_local LoopStarter starter;
  return starter;
}

}  // namespace

CoreShare::CoreShare(int wanted_threads) {
  LoopStarter& own = this_loop_starter();
  const ShareClock::time_point now = ShareClock::now();
  const std::scoped_lock lock(loop_starters().mutex);
  own.wanted_threads = wanted_threads;
  own.busy_until = ShareClock::time_point::max();
  int cores = 0;
  int demand = 0;
  for (const LoopStarter* each : loop_starters().all) {
    if (each->busy_until.load() < now) continue;
    cores = std::max(cores, each->wanted_threads);
    demand += each->wanted_threads;
  }
  threads_ = std::max(wanted_threads * cores / std::max(demand, 1), 1);
}

CoreShare::~CoreShare() { this_loop_starter().busy_until = ShareClock::now() + kBusyAfterLoop; }

}  // namespace stoker::cpu
