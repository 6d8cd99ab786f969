#include "device/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

#include "base/error.h"

namespace stoker::cpu {
namespace {

// Longer than the gap between two steps of the engine, and short enough to go unnoticed when idle.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int kPausesPerYield = 256;

void pause_briefly() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// Yields while it spins, in case the thread that it waits for needs this core.
template <typename Condition>
int await(const std::atomic<int>& value, Condition is_met) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1;; ++spins) {
    const int seen = value.load(std::memory_order_acquire);
    if (is_met(seen)) return seen;
    if (spins % kPausesPerYield != 0) {
      pause_briefly();
    } else if (std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    } else {
      value.wait(seen);
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}. Ask for fewer with --threads.", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  unclaimed_ = kStop;
  unclaimed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Loop& loop, int least_claim, int most_claim) {
  if (loop.count <= least_claim || threads_ == 1) {
    loop.call(loop.body, 0, loop.count, 0);
    return;
  }
  loop_ = loop;
  least_claim_.store(least_claim, std::memory_order_relaxed);
  most_claim_.store(most_claim, std::memory_order_relaxed);
  unfinished_.store(loop.count, std::memory_order_relaxed);
  unclaimed_ = loop.count;
  unclaimed_.notify_all();
  work(0);
  await(unfinished_, [](int left) { return left == 0; });
}

void ThreadPool::work(int thread) {
  int done = 0;
  for (int left = unclaimed_.load(std::memory_order_relaxed); left > 0;) {
    const int share = std::max(left / (2 * threads_), least_claim_.load(std::memory_order_relaxed));
    const int claim = std::min({share, left, most_claim_.load(std::memory_order_relaxed)});
    if (!unclaimed_.compare_exchange_weak(left, left - claim)) continue;
    const int begin = loop_.count - left;
    loop_.call(loop_.body, begin, begin + claim, thread);
    done += claim;
    left = unclaimed_.load(std::memory_order_relaxed);
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) unfinished_.notify_one();
}

void ThreadPool::serve(int thread) {
  while (await(unclaimed_, [](int left) { return left != 0; }) != kStop) work(thread);
}

}  // namespace stoker::cpu
