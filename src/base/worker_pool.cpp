#include "base/worker_pool.h"

namespace stoker {

WorkerPool::WorkerPool(int threads) {
  for (int index = 0; index < threads; ++index) {
    threads_.emplace_back([this](const std::stop_token& stop) {
      while (const auto task = next_task(stop)) task();
    });
  }
}

void WorkerPool::run(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  arrived_.notify_one();
}

std::function<void()> WorkerPool::next_task(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, stop, [this] { return !tasks_.empty(); });
  if (stop.stop_requested()) return nullptr;
  auto task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace stoker
