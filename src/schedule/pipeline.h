#pragma once

#include <functional>
#include <utility>

#include "schedule/scheduler.h"
#include "step/executor.h"

namespace stoker {

// Passes steps from a scheduler through an executor. An asynchronous executor is kept one step ahead, so
// that scheduling, events and masks all overlap with its work.
class Pipeline {
 public:
  // `report` is called whenever the scheduler may have new events or statistics, before any wait.
  Pipeline(Scheduler& scheduler, Executor& executor, std::function<void()> report)
      : scheduler_(scheduler), executor_(executor), report_(std::move(report)) {}

  bool is_busy() const { return in_flight_ || scheduler_.has_requests(); }

  // Starts a step and ends a step, as far as there are any.
  void advance();

 private:
  void collect();

  Scheduler& scheduler_;
  Executor& executor_;
  std::function<void()> report_;
  bool in_flight_ = false;  // A step has been sampled and not collected.
};

}  // namespace stoker
