#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace stoker {

// Threads that start tasks in the order of their arrival, and sleep while there are none.
// Safe from any thread. When the pool dies, tasks that have not started are dropped.
class WorkerPool {
 public:
  explicit WorkerPool(int threads);

  void run(std::function<void()> task);  // Which must not throw.

 private:
  std::function<void()> next_task(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::jthread> threads_;
};

}  // namespace stoker
