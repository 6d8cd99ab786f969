#include "device/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <limits>
#include <system_error>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/cpu/core_share.h"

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

ThreadPool::ThreadPool(int threads) : threads_(threads), ranges_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}. Ask for fewer with --threads.", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  loop_number_ = kStop;
  invite(threads_);
  loop_number_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Loop& loop) {
  const int grains = divide_up(loop.count, loop.grain);
  if (grains <= 1) return loop.call(loop.body, 0, loop.count, 0);
  const CoreShare share(threads_);
  if (share.threads() == 1) return loop.call(loop.body, 0, loop.count, 0);
  invite(share.threads());
  loop_ = loop;
  unfinished_.store(grains, std::memory_order_relaxed);
  const auto first_of = [&](int64_t thread) {
    return static_cast<int>(divide_up(grains * thread, share.threads()));
  };
  for (int thread = 0; thread < share.threads(); ++thread) {
    ranges_[thread].unclaimed.store({first_of(thread), first_of(thread + 1)}, std::memory_order_release);
  }
  loop_number_ = loop_number_ % std::numeric_limits<int>::max() + 1;
  loop_number_.notify_all();
  work(0);
  await(unfinished_, [](int left) { return left == 0; });
}

void ThreadPool::invite(int threads) {
  if (invited_ == threads) return;
  invited_ = threads;
  invited_.notify_all();
}

// Returns the number of grains done.
int ThreadPool::work_on(int owner, int thread) {
  std::atomic<Grains>& unclaimed = ranges_[owner].unclaimed;
  int done = 0;
  for (Grains left = unclaimed.load(); left.begin < left.end;) {
    const bool is_own = owner == thread;
    const int cut =
        is_own ? left.begin + 1 : left.end - std::max((left.end - left.begin) / (2 * threads_), 1);
    const Grains front = {left.begin, cut};
    const Grains back = {cut, left.end};
    if (!unclaimed.compare_exchange_weak(left, is_own ? back : front)) continue;
    const auto [begin, end] = is_own ? front : back;
    loop_.call(loop_.body, begin * loop_.grain, std::min(end * loop_.grain, loop_.count), thread);
    done += end - begin;
    left = unclaimed.load();
  }
  return done;
}

void ThreadPool::work(int thread) {
  int done = 0;
  for (int i = 0; i < threads_; ++i) done += work_on((thread + i) % threads_, thread);
  if (done > 0 && unfinished_.fetch_sub(done) == done) unfinished_.notify_one();
}

void ThreadPool::serve(int thread) {
  for (int seen = 0; seen != kStop; work(thread)) {
    seen = await(loop_number_, [&](int number) { return number != seen; });
    for (int invited = invited_; invited <= thread; invited = invited_) invited_.wait(invited);
  }
}

}  // namespace stoker::cpu
