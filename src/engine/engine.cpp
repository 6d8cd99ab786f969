#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "schedule/pipeline.h"
#include "schedule/scheduler.h"

namespace stoker {

class Engine::Loop {
 public:
  Loop(LoadedModel model, EngineOptions options)
      : model_(std::move(model)),
        options_(std::move(options)),
        scheduler_(model_.executor->limits(), model_.plan.max_prefill_beside_decodes,
                   model_.mover ? model_.mover->limits() : TierLimits{}),
        pipeline_(scheduler_, *model_.executor, model_.mover.get(), [this] { report(); }),
        statistics_(scheduler_.statistics()),
        mover_(std::move(model_.mover)),
        thread_([this] { run(); }) {}

  const Plan& plan() const { return model_.plan; }

  Submission submit(GenerationRequest request, EventCallback on_event) {
    const RequestId id = next_id_++;
    auto sequence = std::make_shared<Sequence>(id, std::move(request), model_.executor->limits());
    const std::scoped_lock lock(mutex_);
    if (deadline_) return {.refusal = Refusal::kStopped};
    if (open_count_ - plan().max_num_seqs >= options_.max_waiting_requests) {
      return {.refusal = Refusal::kQueueFull};
    }
    ++open_count_;
    inbox_.arrivals.push_back({std::move(sequence), std::move(on_event)});
    wake();
    return {.id = id};
  }

  void cancel(RequestId id) {
    const std::scoped_lock lock(mutex_);
    if (open_count_ == 0) return;
    inbox_.cancellations.push_back(id);
    wake();
  }

  std::future<void> reset_prefix_cache() {
    const std::scoped_lock lock(mutex_);
    if (deadline_) fail("The engine is stopping.");
    wake();
    return inbox_.resets.emplace_back().get_future();
  }

  EngineStatistics statistics() const {
    const std::scoped_lock lock(mutex_);
    EngineStatistics statistics = statistics_;
    statistics.waiting = open_count_ - statistics.running;  // Those in the inbox too.
    statistics.page_bytes = plan().page_bytes;
    return statistics;
  }

  void stop(Seconds grace) {
    std::unique_lock lock(mutex_);
    deadline_ = std::min(deadline_.value_or(Deadline::max()), Deadline(Clock::now() + grace));
    changed_.notify_all();
    changed_.wait(lock, [&] { return ended_; });
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Deadline = std::chrono::time_point<Clock, Seconds>;

  struct Arrival {
    std::shared_ptr<Sequence> sequence;
    EventCallback on_event;
  };

  struct Inbox {
    std::vector<Arrival> arrivals;
    std::vector<RequestId> cancellations;
    std::vector<std::promise<void>> resets;
    bool is_empty = true;  // The mover's news count too.
    bool out_of_time = false;
  };

  // With the mutex held.
  void wake() {
    inbox_.is_empty = false;
    changed_.notify_all();
  }

  void run() {
    std::optional<std::string> failure;
    try {
      open_tiers();
      while (auto inbox = wait_for_work()) {
        apply(*inbox);
        pipeline_.advance();
      }
      flush_to_disk();
    } catch (const std::exception& error) {
      failure = error.what();
      fail_all(*failure);
    }
    {
      const std::scoped_lock lock(mutex_);
      ended_ = true;
      changed_.notify_all();
    }
    if (failure && options_.on_failure) options_.on_failure(*failure);
  }

  void open_tiers() {
    if (!mover_) return;
    mover_->open([this] {
      const std::scoped_lock lock(mutex_);
      wake();
    });
  }

  // Nothing if the engine is stopping and all requests are done.
  std::optional<Inbox> wait_for_work() {
    std::unique_lock lock(mutex_);
    const auto is_out_of_time = [&] { return deadline_ && Clock::now() >= *deadline_; };
    while (!pipeline_.is_busy() && inbox_.is_empty) {
      if (!deadline_) {
        changed_.wait(lock);
      } else if (!scheduler_.has_requests()) {
        return std::nullopt;
      } else if (is_out_of_time()) {
        break;
      } else {
        changed_.wait_until(lock, *deadline_);
      }
    }
    inbox_.out_of_time = is_out_of_time();
    return std::exchange(inbox_, {});
  }

  void flush_to_disk() {
    if (!mover_ || mover_->limits().disk_pages == 0) return;
    const Clock::time_point start = Clock::now();
    scheduler_.tiers().begin_flush();
    for (pipeline_.advance(); scheduler_.tiers().expects_news(); pipeline_.advance()) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return !std::exchange(inbox_.is_empty, true); });
    }
    const uint64_t pages = scheduler_.tiers()[Tier::kDisk].filled_count();
    log::info("The disk cache has {} tokens, after {:.2f} s of flushing.", format_count(pages * kPageTokens),
              Seconds(Clock::now() - start).count());
  }

  void apply(Inbox& inbox) {
    for (auto& [sequence, on_event] : inbox.arrivals) {
      callbacks_.emplace(sequence->id, std::move(on_event));
      scheduler_.add(std::move(sequence));
    }
    for (const RequestId id : inbox.cancellations) scheduler_.abort(id, FinishReason::kCancelled);
    if (inbox.out_of_time) {
      for (const auto& [id, on_event] : callbacks_) scheduler_.abort(id, FinishReason::kShutdown);
    }
    for (std::promise<void>& done : inbox.resets) {
      scheduler_.reset_cache();
      report();
      if (mover_) {
        mover_->clear_disk(std::move(done));
      } else {
        done.set_value();
      }
    }
  }

  void report() {
    std::vector<AddressedEvent> events = scheduler_.take_events();
    const auto finished =
        std::ranges::count_if(events, [](auto& sent) { return sent.event.finish.has_value(); });
    {
      const std::scoped_lock lock(mutex_);
      statistics_ = scheduler_.statistics();
      open_count_ -= static_cast<int>(finished);
    }
    for (auto& [id, event] : events) {
      const auto callback = callbacks_.find(id);
      const bool is_last = event.finish.has_value();
      callback->second(std::move(event));
      if (is_last) callbacks_.erase(callback);
    }
  }

  void fail_all(const std::string& message) {
    {
      const std::scoped_lock lock(mutex_);
      deadline_ = Clock::now();
      open_count_ = statistics_.running = statistics_.used_pages = 0;
      inbox_.resets.clear();
      for (auto& [sequence, on_event] : inbox_.arrivals)
        callbacks_.emplace(sequence->id, std::move(on_event));
    }
    for (const auto& [id, on_event] : std::exchange(callbacks_, {})) {
      on_event({.finish = FinishReason::kError, .error = message});
    }
  }

  LoadedModel model_;
  const EngineOptions options_;
  std::atomic<RequestId> next_id_ = 1;

  // Of the engine's thread alone.
  Scheduler scheduler_;
  Pipeline pipeline_;
  std::map<RequestId, EventCallback> callbacks_;

  mutable std::mutex mutex_;  // Guards this group.
  std::condition_variable changed_;
  Inbox inbox_;
  int open_count_ = 0;
  EngineStatistics statistics_;
  std::optional<Deadline> deadline_;  // Set once the engine is stopping.
  bool ended_ = false;

  std::unique_ptr<TierMover> mover_;  // May be null. Its threads use the mutex.
  std::jthread thread_;               // Last, so that it starts after and ends before all that it uses.
};

Engine::Engine(LoadedModel model, EngineOptions options)
    : loop_(std::make_unique<Loop>(std::move(model), std::move(options))) {}

Engine::~Engine() { stop(); }

const Plan& Engine::plan() const { return loop_->plan(); }

Submission Engine::submit(GenerationRequest request, EventCallback on_event) {
  return loop_->submit(std::move(request), std::move(on_event));
}

void Engine::cancel(RequestId id) { loop_->cancel(id); }

EngineStatistics Engine::statistics() const { return loop_->statistics(); }

void Engine::reset_prefix_cache() { loop_->reset_prefix_cache().get(); }

void Engine::stop(Seconds grace) { loop_->stop(grace); }

}  // namespace stoker
