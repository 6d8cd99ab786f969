#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <utility>

#include "schedule/scheduler.h"
#include "step/executor.h"
#include "step/mover.h"

namespace stoker {

// Passes steps from a scheduler through an executor, and its transfers through a mover, if there is one. An
// asynchronous executor is kept one step ahead, so that scheduling, events and masks overlap with its work.
// Only steps with guesses wait for the one before.
class Pipeline {
 public:
  using Clock = std::chrono::steady_clock;

  // `report` is called whenever the scheduler may have new events or statistics, before any wait. `now` times
  // the steps.
  Pipeline(Scheduler& scheduler, Executor& executor, Mover* mover, std::function<void()> report,
           std::function<Clock::time_point()> now = Clock::now)
      : scheduler_(scheduler),
        executor_(executor),
        mover_(mover),
        report_(std::move(report)),
        now_(std::move(now)) {}

  // If not, `advance` has nothing to do until the scheduler is changed or the mover has completions.
  bool is_busy() const { return is_busy_; }

  // Starts a step and ends a step, as far as there are any.
  void advance();

  // Ends the step in flight, if there is one.
  void drain();

  Seconds expected_time() const;  // Of the step in flight. Zero if there is none, or no measurement.

 private:
  struct RunningStep {
    StepLoad load;
    bool is_repair;
    Clock::time_point start;
  };

  RunningStep run_layers(const Step& step);
  void await_masks();
  void start_transfers();
  void collect();

  Scheduler& scheduler_;
  Executor& executor_;
  Mover* mover_;
  std::function<void()> report_;
  std::function<Clock::time_point()> now_;
  std::optional<RunningStep> in_flight_;  // Sampled and not collected.
  Clock::time_point last_end_;
  bool is_busy_ = false;
};

}  // namespace stoker
