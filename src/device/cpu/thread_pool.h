#pragma once

#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

namespace stoker::cpu {

// Runs loops on the calling thread and on workers that spin briefly between loops and then sleep.
//
// Each thread starts on an equal share of a loop, and then helps with the others'. A loop ends when its work
// is done, not when all threads have shown up, so a worker that is asleep or has lost its core delays nobody.
// While other pools are busy, a loop takes only its CoreShare of the workers, and the rest sleep. Used by one
// thread at a time. Loop bodies must not throw.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // The caller counts as thread 0.
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(index, thread) for each index in [0, count). A thread gets consecutive indices, so that it
  // reads memory in one stream, and at least `grain` of them. For tasks of about equal length.
  template <typename Body>
  void for_each(int count, int grain, const Body& body) {
    run({count, grain, &body, &call<Body>});
  }

  // The same, but tasks start in the order of their indices. For uneven tasks, the longest first.
  template <typename Body>
  void for_each_in_order(int count, const Body& body) {
    std::atomic<int> next = 0;
    for_each(count, 1, [&](int /*index*/, int thread) { body(next++, thread); });
  }

 private:
  struct Loop {
    int count;
    int grain;
    const void* body;
    void (*call)(const void* body, int begin, int end, int thread);
  };

  struct Grains {
    int begin;
    int end;
  };

  // Processors fetch cache lines in pairs.
  static constexpr size_t kApart = 128;

  // What nobody has claimed of one thread's share. The owner takes from the front, others from the back.
  struct alignas(kApart) TaskRange {
    std::atomic<Grains> unclaimed;
  };

  template <typename Body>
  static void call(const void* body, int begin, int end, int thread) {
    for (int index = begin; index < end; ++index) (*static_cast<const Body*>(body))(index, thread);
  }

  void run(const Loop& loop);
  void invite(int threads);
  int work_on(int owner, int thread);
  void work(int thread);
  void serve(int thread);
  void stop();

  static constexpr int kStop = -1;

  int threads_;
  std::vector<TaskRange> ranges_;
  std::vector<std::thread> workers_;
  // Read only after a claim has succeeded, which keeps the loop from ending.
  alignas(kApart) Loop loop_{};
  std::atomic<int> invited_ = 0;                     // Threads from this number on sleep.
  std::atomic<int> loop_number_ = 0;                 // Or kStop.
  alignas(kApart) std::atomic<int> unfinished_ = 0;  // Grains.
};

}  // namespace stoker::cpu
