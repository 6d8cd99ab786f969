#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace stoker::cpu {

// Runs loops on the calling thread and on workers that spin briefly between loops and then sleep.
//
// Threads claim work as they become free, and a loop ends when its work is done, not when all threads have
// shown up. So a worker that is asleep or has lost its core delays nobody. Used by one thread at a time.
// Loop bodies must not throw.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // The caller counts as thread 0.
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(begin, end, thread) on ranges that cover [0, count). They start long, so that memory is read
  // in long streams, and shrink to `grain`, so that threads finish together.
  template <typename Body>
  void for_ranges(int count, int grain, const Body& body) {
    run({count, &body, &call<Body>}, grain, count);
  }

  // Calls body(index, thread) for each index in [0, count), starting them in order. For uneven tasks.
  template <typename Body>
  void for_each(int count, const Body& body) {
    const auto on_range = [&](int begin, int end, int thread) {
      for (int index = begin; index < end; ++index) body(index, thread);
    };
    run({count, &on_range, &call<decltype(on_range)>}, 1, 1);
  }

 private:
  struct Loop {
    int count;
    const void* body;
    void (*call)(const void* body, int begin, int end, int thread);
  };

  template <typename Body>
  static void call(const void* body, int begin, int end, int thread) {
    (*static_cast<const Body*>(body))(begin, end, thread);
  }

  void run(const Loop& loop, int least_claim, int most_claim);
  void work(int thread);
  void serve(int thread);
  void stop();

  static constexpr int kStop = -1;

  int threads_;
  std::vector<std::thread> workers_;
  // Read only after a claim has succeeded, which keeps the loop from ending.
  alignas(64) Loop loop_{};
  std::atomic<int> least_claim_ = 1;
  std::atomic<int> most_claim_ = 1;
  std::atomic<int> unclaimed_ = 0;  // Or kStop.
  alignas(64) std::atomic<int> unfinished_ = 0;
};

}  // namespace stoker::cpu
