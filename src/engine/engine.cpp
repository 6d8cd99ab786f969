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
#include "runner/ngram_prefetcher.h"
#include "schedule/pipeline.h"
#include "schedule/scheduler.h"
#include "schedule/speculate/speculator.h"

namespace stoker {
namespace {

// How often an idle engine asks whether its device is still alive.
constexpr Seconds kDeviceCheckInterval{1};

// Beside a step of this length, the time to schedule the next is nothing. Queueing that one early would only
// make a request that arrives meanwhile wait for both.
constexpr Seconds kLongStep{0.1};

// Experts in RAM cross the bus once for each step, however few its tokens. So only full steps are efficient.
PromptShare prompt_share_for(const Plan& plan) {
  PromptShare share{.most = plan.max_prefill_beside_decodes};
  if (plan.placement.has_ram_experts()) {
    share.least = share.most;
  }
  return share;
}

}  // namespace

class Engine::Loop {
 public:
  Loop(LoadedModel model, EngineOptions options)
      : model_(std::move(model)),
        parked_cache_(std::move(options.parked_cache)),
        options_(std::move(options)),
        speculator_(model_.plan.speculation),
        scheduler_(model_.executor->limits(), prompt_share_for(model_.plan),
                   model_.mover ? model_.mover->limits() : PerKind<TierLimits>{}),
        pipeline_(scheduler_, *model_.executor, model_.mover.get(), [this] { report(); }),
        progression_(make_progression()),
        statistics_(gather_statistics()),
        mover_(std::move(model_.mover)),
        stages_(std::move(model_.stages)),
        prefetcher_(make_prefetcher()),
        image_encoder_(std::move(model_.image_encoder)),
        thread_([this] { run(); }) {}

  const Plan& plan() const { return model_.plan; }
  ImageEncoder* image_encoder() const { return image_encoder_.get(); }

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

  std::future<void> reset_prefix_cache(TenantId tenant) {
    const std::scoped_lock lock(mutex_);
    if (deadline_) fail("{}", kStopping);
    wake();
    inbox_.resets.push_back({.tenant = tenant});
    return inbox_.resets.back().done.get_future();
  }

  std::future<StageSwitch> next_stage(bool keeps_cache) {
    if (!options_.switches_stages_manually)
      fail("Stages are switched by request only with --progressive-manual.");
    if (!stages_) fail("The model is whole already, since it started without a stage file.");
    const std::scoped_lock lock(mutex_);
    if (deadline_) fail("{}", kStopping);
    wake();
    inbox_.stage_orders.push_back({.keeps_cache = keeps_cache});
    return inbox_.stage_orders.back().done.get_future();
  }

  std::optional<std::string> load_error() const { return stages_ ? stages_->status().error : std::nullopt; }

  EngineStatistics statistics() const {
    const std::scoped_lock lock(mutex_);
    EngineStatistics statistics = statistics_;
    statistics.waiting = open_count_ - statistics.running;  // Those in the inbox too.
    statistics.entry_bytes = plan().entry_bytes();
    if (image_encoder_) statistics.encoded_images = image_encoder_->encoded_images();
    return statistics;
  }

  void stop(Seconds grace) {
    std::unique_lock lock(mutex_);
    deadline_ = std::min(deadline_.value_or(Deadline::max()), Deadline(Clock::now() + grace));
    changed_.notify_all();
    changed_.wait(lock, [&] { return ended_; });
  }

  std::unique_ptr<ParkedCache> park_cache(uint64_t most_bytes) {
    {
      const std::scoped_lock lock(mutex_);
      STOKER_CHECK(ended_);
      if (has_failed_) return nullptr;
    }
    return std::make_unique<ParkedCache>(scheduler_.cache(), model_.pools, cache_format(), most_bytes);
  }

 private:
  static constexpr const char* kStopping = "The engine is stopping.";

  using Clock = std::chrono::steady_clock;
  using Deadline = std::chrono::time_point<Clock, Seconds>;

  struct Arrival {
    std::shared_ptr<Sequence> sequence;
    EventCallback on_event;
  };

  struct Reset {
    TenantId tenant;
    std::promise<void> done;
  };

  struct Inbox {
    std::vector<Arrival> arrivals;
    std::vector<RequestId> cancellations;
    std::vector<Reset> resets;
    std::vector<StageOrder> stage_orders;
    bool is_empty = true;  // Completions of the mover, and later stages, count too.
    bool out_of_time = false;
  };

  std::optional<Progression> make_progression() {
    if (!model_.stages) return std::nullopt;
    return std::optional<Progression>(
        std::in_place, *model_.stages, scheduler_, pipeline_, [this] { report(); },
        options_.switches_stages_manually);
  }

  std::unique_ptr<Prefetcher> make_prefetcher() {
    const NgramTable* table = model_.resident ? model_.resident->spec.ngram_table.get() : nullptr;
    return table ? std::make_unique<NgramPrefetcher>(*table, waker()) : nullptr;
  }

  EngineStatistics gather_statistics() const {
    EngineStatistics statistics = scheduler_.statistics();
    if (progression_) progression_->add_to(statistics);
    return statistics;
  }

  ParkedCache::Format cache_format() const { return {model_.arithmetic_version, plan().entry_bytes()}; }

  // With the mutex held.
  void wake() {
    inbox_.is_empty = false;
    changed_.notify_all();
  }

  void run() {
    if (plan().speculation.most_guesses > 0) scheduler_.set_drafter(&speculator_);
    scheduler_.set_prefetcher(prefetcher_.get());
    scheduler_.set_synthetic_length(plan().speculation.options.synthetic_length);
    std::optional<std::string> failure;
    try {
      if (parked_cache_)
        std::exchange(parked_cache_, nullptr)->restore(scheduler_.cache(), model_.pools, cache_format());
      if (stages_) stages_->start(waker());
      if (image_encoder_) image_encoder_->on_progress(waker());
      open_tiers_when_due();
      while (auto inbox = wait_for_work()) {
        apply(*inbox);
        if (are_tiers_open_) mover_->balance(scheduler_.cache());
        if (progression_) progression_->before_step();
        pipeline_.advance();
        if (!should_run_ahead()) pipeline_.drain();
        if (progression_) progression_->after_step();
        if (image_encoder_) {
          image_encoder_->note_step(pipeline_.is_busy());
          image_encoder_->throw_if_failed();
        }
        open_tiers_when_due();
      }
      pipeline_.drain();
      flush_to_disk();
    } catch (const std::exception& error) {
      failure = error.what();
      fail_all(*failure);
    }
    if (progression_) progression_->refuse_order(kStopping);
    {
      const std::scoped_lock lock(mutex_);
      ended_ = true;
      has_failed_ = failure.has_value();
      changed_.notify_all();
    }
    if (failure && options_.on_failure) options_.on_failure(*failure);
  }

  // Whether to queue the next step while the one in flight runs.
  bool should_run_ahead() const {
    // The first answer would wait while the graph of the next step is captured.
    if (!model_.resident->spec.pooler && scheduler_.statistics().generated_tokens == 0) return false;
    // Cards that hold different layers work on two steps at once.
    const auto cards =
        std::ranges::count_if(plan().placement.gpu_layers, [](int layers) { return layers > 0; });
    return cards > 1 || pipeline_.expected_time() < kLongStep;
  }

  std::function<void()> waker() {
    return [this] {
      const std::scoped_lock lock(mutex_);
      wake();
    };
  }

  // Pinning RAM and hashing the weights would also compete with the later stages of a progressive start.
  void open_tiers_when_due() {
    if (!mover_ || are_tiers_open_ || scheduler_.cache().is_closed()) return;
    mover_->open(waker(), options_.ram_budget);
    are_tiers_open_ = true;
  }

  // Nothing if the engine is stopping and all requests are done.
  std::optional<Inbox> wait_for_work() {
    std::unique_lock lock(mutex_);
    const auto is_out_of_time = [&] { return deadline_ && Clock::now() >= *deadline_; };
    if (deadline_ && open_count_ == 0 && inbox_.is_empty) return std::nullopt;  // Idle repairs may be left.
    while (!pipeline_.is_busy() && inbox_.is_empty) {
      if (!deadline_) {
        if (changed_.wait_for(lock, kDeviceCheckInterval) == std::cv_status::no_timeout) continue;
        lock.unlock();
        model_.executor->check_device();
        lock.lock();
      } else if (open_count_ == 0) {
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
    const auto has_disk = [](const TierLimits& limits) { return limits.disk_pages > 0; };
    if (!are_tiers_open_ || std::ranges::none_of(mover_->limits().values, has_disk)) return;
    const Clock::time_point start = Clock::now();
    scheduler_.begin_flush();
    for (pipeline_.advance(); scheduler_.cache().expects_completions(); pipeline_.advance()) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return !std::exchange(inbox_.is_empty, true); });
    }
    const TierStatistics disk = scheduler_.statistics().tiers[Tier::kDisk];
    log::info("The disk cache has {}, after {:.2f} s of flushing.", describe_entries(disk.filled),
              Seconds(Clock::now() - start).count());
  }

  void add(std::shared_ptr<Sequence> sequence) {
    if (progression_) return progression_->scheduler().add(std::move(sequence));
    scheduler_.add(std::move(sequence));
  }

  void abort(RequestId id, FinishReason reason) {
    if (progression_) return progression_->scheduler().abort(id, reason);
    scheduler_.abort(id, reason);
  }

  void apply(Inbox& inbox) {
    for (auto& [sequence, on_event] : inbox.arrivals) {
      callbacks_.emplace(sequence->id, std::move(on_event));
      add(std::move(sequence));
    }
    for (const RequestId id : inbox.cancellations) abort(id, FinishReason::kCancelled);
    if (inbox.out_of_time) {
      for (const auto& [id, on_event] : callbacks_) abort(id, FinishReason::kShutdown);
    }
    for (StageOrder& order : inbox.stage_orders) progression_->take(std::move(order));
    for (auto& [tenant, done] : inbox.resets) {
      scheduler_.reset_cache(tenant);
      report();
      if (mover_) {
        mover_->clear_disk(tenant, std::move(done));
      } else {
        done.set_value();
      }
    }
  }

  void report() {
    std::vector<AddressedEvent> events = scheduler_.take_events();
    if (progression_) progression_->scheduler().mark_stages(events);
    const auto finished =
        std::ranges::count_if(events, [](auto& sent) { return sent.event.finish.has_value(); });
    {
      const std::scoped_lock lock(mutex_);
      statistics_ = gather_statistics();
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
      open_count_ = statistics_.running = 0;
      statistics_.held = {};
      inbox_.resets.clear();
      inbox_.stage_orders.clear();
      for (auto& [sequence, on_event] : inbox_.arrivals)
        callbacks_.emplace(sequence->id, std::move(on_event));
    }
    for (const auto& [id, on_event] : std::exchange(callbacks_, {})) {
      on_event({.finish = FinishReason::kError, .error = message});
    }
  }

  LoadedModel model_;
  std::shared_ptr<const ParkedCache> parked_cache_;  // Until it is restored.
  const EngineOptions options_;
  std::atomic<RequestId> next_id_ = 1;

  // Of the engine's thread alone.
  Speculator speculator_;
  Scheduler scheduler_;
  Pipeline pipeline_;
  std::optional<Progression> progression_;
  bool are_tiers_open_ = false;
  std::map<RequestId, EventCallback> callbacks_;

  mutable std::mutex mutex_;  // Guards this group.
  std::condition_variable changed_;
  Inbox inbox_;
  int open_count_ = 0;
  EngineStatistics statistics_;
  std::optional<Deadline> deadline_;  // Set once the engine is stopping.
  bool ended_ = false;
  bool has_failed_ = false;

  // These four may be null. Their threads use the mutex.
  std::unique_ptr<TierMover> mover_;
  std::unique_ptr<StageLoader> stages_;
  std::unique_ptr<Prefetcher> prefetcher_;
  std::unique_ptr<ImageEncoder> image_encoder_;
  std::jthread thread_;  // Last, so that it starts after and ends before all that it uses.
};

Engine::Engine(LoadedModel model, EngineOptions options)
    : loop_(std::make_unique<Loop>(std::move(model), std::move(options))) {}

Engine::~Engine() { stop(); }

const Plan& Engine::plan() const { return loop_->plan(); }

ImageEncoder* Engine::image_encoder() const { return loop_->image_encoder(); }

Submission Engine::submit(GenerationRequest request, EventCallback on_event) {
  return loop_->submit(std::move(request), std::move(on_event));
}

void Engine::cancel(RequestId id) { loop_->cancel(id); }

EngineStatistics Engine::statistics() const { return loop_->statistics(); }

void Engine::reset_prefix_cache(TenantId tenant) { loop_->reset_prefix_cache(tenant).get(); }

StageSwitch Engine::next_stage(bool keeps_cache) { return loop_->next_stage(keeps_cache).get(); }

std::optional<std::string> Engine::load_error() const { return loop_->load_error(); }

void Engine::stop(Seconds grace) { loop_->stop(grace); }

std::unique_ptr<ParkedCache> Engine::park_cache(uint64_t most_bytes) { return loop_->park_cache(most_bytes); }

}  // namespace stoker
