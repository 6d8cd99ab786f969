#include "generate/model_set.h"

#include <algorithm>
#include <condition_variable>
#include <future>
#include <list>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "generate/task.h"

namespace stoker {
namespace {

// Each attempt may unload other models, so a client must not be able to repeat it at will.
constexpr std::chrono::seconds kTimeBetweenFailedLoads{30};

// Prometheus's counters must not fall when a model is loaded again.
void add_totals(EngineStatistics& sum, const EngineStatistics& part) {
  for (const auto total :
       {&EngineStatistics::steps, &EngineStatistics::prompt_tokens, &EngineStatistics::generated_tokens,
        &EngineStatistics::prefix_queries, &EngineStatistics::prefix_hits, &EngineStatistics::preemptions,
        &EngineStatistics::encoded_images}) {
    sum.*total += part.*total;
  }
  for (const Tier tier : kTiers) {
    sum.tiers[tier].hit_tokens += part.tiers[tier].hit_tokens;
    sum.tiers[tier].hit_snapshots += part.tiers[tier].hit_snapshots;
  }
  sum.drafts.drafts += part.drafts.drafts;
  sum.drafts.guesses += part.drafts.guesses;
  sum.drafts.accepted += part.drafts.accepted;
  sum.drafts.deepest = std::max(sum.drafts.deepest, part.drafts.deepest);
  for (int place = 0; place < part.drafts.deepest; ++place)
    sum.drafts.accepted_at[place] += part.drafts.accepted_at[place];
}

bool have_files_changed(const FileWatch& watch) try {
  watch.throw_if_changed();
  return false;
} catch (const Error&) {
  return true;
}

}  // namespace

// What leases refer to. They may outlive the set, in tasks that a stopped server never runs.
struct ModelSet::Usage {
  explicit Usage(size_t models) : leases(models), last_use(models) {}

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<int> leases;
  std::vector<Clock::time_point> last_use;
};

struct ModelSet::Slot {
  struct Waiting {
    uint64_t arrival;
    Waiter waiter;
  };

  OfferedModel offer;
  const ModelText* text = nullptr;
  bool is_loaded = false;
  bool is_closing = false;  // It is in another model's way, so new requests wait for its next turn.
  bool is_broken = false;   // Its engine has failed.
  std::optional<Clock::time_point> failed_at;
  std::list<Waiting> waiting;
  uint64_t loads = 0;
  EngineStatistics earlier_totals;
  std::shared_ptr<ParkedCache> parked;
};

ModelSet::ModelSet(std::unique_ptr<ServedModel> model) : usage_(std::make_shared<Usage>(1)), slots_(1) {
  Slot& slot = slots_.front();
  slot.text = model->text.get();
  slot.is_loaded = true;
  slot.offer.plan = model->engine->plan();
  slot.offer.model = std::move(model);
}

ModelSet::ModelSet(std::vector<OfferedModel> models, ModelSetOptions options)
    : options_(std::move(options)), usage_(std::make_shared<Usage>(models.size())), slots_(models.size()) {
  for (int index = 0; index < size(); ++index) slots_[index].offer = std::move(models[index]);
  loader_ = std::jthread([this] { run(); });
}

ModelSet::~ModelSet() { stop(); }

int ModelSet::size() const { return static_cast<int>(slots_.size()); }

const std::string& ModelSet::name(int index) const { return slots_[index].offer.model->name; }

std::optional<int> ModelSet::find(std::string_view name) const {
  for (int index = 0; index < size(); ++index) {
    const OfferedModel& offer = slots_[index].offer;
    if (name == offer.model->name || (name == offer.alias && !name.empty())) return index;
  }
  return std::nullopt;
}

const ModelSpec* ModelSet::spec(int index) const {
  const ServedModel& model = *slots_[index].offer.model;
  return model.checkpoint ? &model.spec : nullptr;
}

ModelStatus ModelSet::status(int index) const {
  const std::scoped_lock lock(usage_->mutex);
  const Slot& slot = slots_[index];
  ModelStatus status{.name = name(index),
                     .generates_text = spec(index) != nullptr && serves(*spec(index), Task::kGenerate),
                     .reads_images = slot.offer.plan.vision.has_value(),
                     .is_loaded = slot.is_loaded,
                     .has_failed = slot.failed_at || spec(index) == nullptr,
                     .loads = slot.loads,
                     .context_length = slot.offer.plan.max_model_len,
                     .max_sequences = slot.offer.plan.max_num_seqs,
                     .text = slot.text};
  if (slot.is_loaded) {
    status.statistics = slot.offer.model->engine->statistics();
    status.load_error = slot.offer.model->engine->load_error();
  }
  status.statistics.entry_bytes = slot.offer.plan.entry_bytes();
  status.statistics.waiting += static_cast<int>(slot.waiting.size());
  add_totals(status.statistics, slot.earlier_totals);
  return status;
}

// This and the next two need the mutex.
ModelLease ModelSet::lease(int index) {
  ++usage_->leases[index];
  return {slots_[index].offer.model.get(), [usage = usage_, index](const ServedModel* /*model*/) {
            const std::scoped_lock lock(usage->mutex);
            usage->last_use[index] = Clock::now();
            if (--usage->leases[index] == 0) usage->changed.notify_all();
          }};
}

bool ModelSet::is_open(int index) const {
  const Slot& slot = slots_[index];
  return slot.is_loaded && !slot.is_closing && !slot.is_broken;
}

std::optional<std::string> ModelSet::why_refused(int index) const {
  if (is_stopping_) return "The server is stopping.";
  const std::optional<Clock::time_point>& failed_at = slots_[index].failed_at;
  if (spec(index) != nullptr && (!failed_at || Clock::now() > *failed_at + kTimeBetweenFailedLoads))
    return std::nullopt;
  return fmt::format("The model {} failed to load. The server's log says why.", name(index));
}

ModelLease ModelSet::try_lease(int index) {
  const std::scoped_lock lock(usage_->mutex);
  return is_open(index) ? lease(index) : nullptr;
}

void ModelSet::await_lease(int index, Waiter waiter) {
  std::unique_lock lock(usage_->mutex);
  if (const std::optional<std::string> reason = why_refused(index)) {
    lock.unlock();
    return waiter.on_refused(*reason);
  }
  if (waiter.has_left()) return;
  slots_[index].waiting.push_back({++arrivals_, std::move(waiter)});
  usage_->changed.notify_all();
}

void ModelSet::drop_waiters_that_left() {
  const std::scoped_lock lock(usage_->mutex);
  for (Slot& slot : slots_) {
    if (slot.waiting.remove_if([](const Slot::Waiting& each) { return each.waiter.has_left(); }) > 0)
      usage_->changed.notify_all();
  }
}

void ModelSet::reset_prefix_cache(TenantId tenant) {
  const std::scoped_lock changing(changing_);
  for (Slot& slot : slots_) {
    if (slot.parked) slot.parked->forget(tenant);
    if (slot.offer.model->engine) slot.offer.model->engine->reset_prefix_cache(tenant);
  }
  // An engine's disk cache clears the whole folder, but there may be none.
  if (options_.cache_folder) options_.cache_folder->clear(tenant);
}

void ModelSet::stop() {
  std::unique_lock lock(usage_->mutex);
  is_stopping_ = true;
  usage_->changed.notify_all();
  answer_waiters(lock);
  // No unloading begins from now on, and open requests need not wait for a load that is under way.
  std::vector<Engine*> engines;
  for (const Slot& slot : slots_) {
    if (slot.is_loaded) engines.push_back(slot.offer.model->engine.get());
  }
  lock.unlock();
  for (Engine* engine : engines) engine->stop();
  const std::scoped_lock changing(changing_);
}

void ModelSet::run() {
  std::unique_lock lock(usage_->mutex);
  while (!is_stopping_) {
    answer_waiters(lock);
    if (is_stopping_) return;
    const std::optional<int> wanted = next_to_load();
    close_models_in_the_way(wanted);
    const auto is_answerable = [&](const Slot& slot) {
      return !slot.waiting.empty() && is_open(&slot - slots_.data());
    };
    if (std::ranges::any_of(slots_, is_answerable)) continue;

    Clock::time_point look_again = Clock::now() + std::chrono::hours(1);
    if (const std::optional<int> unused = next_to_unload(look_again)) {
      Slot& slot = slots_[*unused];
      add_totals(slot.earlier_totals, slot.offer.model->engine->statistics());
      slot.is_loaded = slot.is_closing = false;
      lock.unlock();
      unload(*unused);
      lock.lock();
    } else if (wanted && !slots_[*wanted].is_loaded && std::ranges::none_of(slots_, &Slot::is_closing)) {
      lock.unlock();
      load(*wanted);
      lock.lock();
    } else {
      usage_->changed.wait_until(lock, look_again);
    }
  }
}

// Leaves the mutex for a while, since a waiter may end its lease at once.
void ModelSet::answer_waiters(std::unique_lock<std::mutex>& lock) {
  std::vector<std::function<void()>> answers;
  for (int index = 0; index < size(); ++index) {
    const std::optional<std::string> reason = why_refused(index);
    if (!reason && !is_open(index)) continue;
    for (Slot::Waiting& each : std::exchange(slots_[index].waiting, {})) {
      if (reason) {
        answers.emplace_back(std::bind_front(std::move(each.waiter.on_refused), *reason));
      } else {
        answers.emplace_back(std::bind_front(std::move(each.waiter.on_loaded), lease(index)));
      }
    }
  }
  lock.unlock();
  for (const auto& answer : std::exchange(answers, {})) answer();
  lock.lock();
}

// The model of the request that has waited longest, unless that one is loaded and only has to open again.
std::optional<int> ModelSet::next_to_load() const {
  std::optional<int> next;
  for (int index = 0; index < size(); ++index) {
    const Slot& slot = slots_[index];
    if (slot.waiting.empty() || slot.is_loaded) continue;
    if (!next || slot.waiting.front().arrival < slots_[*next].waiting.front().arrival) next = index;
  }
  return next;
}

// Models that are in use, and then those that were used last, have the first right to stay. One that is
// closing has the last, or a busy server might change its mind for ever.
void ModelSet::close_models_in_the_way(std::optional<int> wanted) {
  std::vector<int> loaded;
  for (int index = 0; index < size(); ++index) {
    if (slots_[index].is_loaded) loaded.push_back(index);
  }
  std::ranges::sort(loaded, std::greater{}, [&](int index) {
    return std::tuple(!slots_[index].is_closing, usage_->leases[index] > 0, usage_->last_use[index]);
  });
  MemoryClaim taken = wanted ? slots_[*wanted].offer.claim : MemoryClaim{};
  for (const int index : loaded)
    slots_[index].is_closing = wanted && !taken.add_within(slots_[index].offer.claim, options_.capacity);
}

std::optional<int> ModelSet::next_to_unload(Clock::time_point& look_again) const {
  for (int index = 0; index < size(); ++index) {
    const Slot& slot = slots_[index];
    if (!slot.is_loaded || usage_->leases[index] > 0) continue;
    if (slot.is_closing || slot.is_broken) return index;
    if (!options_.idle_time) continue;
    const Seconds left = *options_.idle_time - (Clock::now() - usage_->last_use[index]);
    if (left <= Seconds(0)) return index;
    if (left < look_again - Clock::now())
      look_again = Clock::now() + std::chrono::ceil<Clock::duration>(left);
  }
  return std::nullopt;
}

void ModelSet::load(int index) {
  const std::scoped_lock changing(changing_);
  Slot& slot = slots_[index];
  ServedModel& model = *slot.offer.model;
  fit_ram_budget(index);
  EngineOptions engine = options_.engine;
  engine.on_failure = [this, index](const std::string& message) { note_engine_failure(index, message); };
  engine.parked_cache = std::exchange(slot.parked, nullptr);
  try {
    // On a new thread, since CUDA's current card and the kernels that are set up for it belong to a thread.
    std::async(std::launch::async, slot.offer.load, std::ref(model), std::move(engine)).get();
  } catch (const std::exception& error) {
    log::error("{} failed to load: {}", model.name, error.what());
    fit_ram_budget(std::nullopt);
  }
  const std::scoped_lock lock(usage_->mutex);
  slot.text = model.text.get();
  slot.is_loaded = model.engine != nullptr;
  slot.failed_at = slot.is_loaded ? std::nullopt : std::optional(Clock::now());
  if (!slot.is_loaded) return;
  slot.offer.plan = model.engine->plan();
  ++slot.loads;
  usage_->last_use[index] = Clock::now();
}

void ModelSet::unload(int index) {
  const std::scoped_lock changing(changing_);
  const Clock::time_point start = Clock::now();
  Slot& slot = slots_[index];
  slot.offer.model->engine->stop();
  park_cache(slot);
  slot.offer.model->engine.reset();
  fit_ram_budget(std::nullopt);
  for (const StoredTensor& tensor : slot.offer.model->checkpoint->tensors()) tensor.release_pages();
  log::info("Unloaded {} in {:.2f} s. {} of its cache stay in RAM.", name(index),
            Seconds(Clock::now() - start).count(), format_size(slot.parked ? slot.parked->bytes() : 0));
  const std::scoped_lock lock(usage_->mutex);
  slot.is_broken = false;
}

// One of several models gets half of the room at most, so that two can swap without loss. The caches of the
// models that have been away longest make way.
void ModelSet::park_cache(Slot& slot) {
  const uint64_t room = options_.parking_bytes / std::min(size(), 2);
  try {
    slot.parked = slot.offer.model->engine->park_cache(room);
  } catch (const std::exception& error) {
    log::warning("The cache of {} is not kept: {}", slot.offer.model->name, error.what());
  }
  std::vector<int> parked;
  for (int index = 0; index < size(); ++index) {
    if (slots_[index].parked) parked.push_back(index);
  }
  {
    const std::scoped_lock lock(usage_->mutex);
    std::ranges::sort(parked, std::greater{}, [&](int index) {
      return std::pair(!slots_[index].waiting.empty(), usage_->last_use[index]);
    });
  }
  uint64_t bytes = 0;
  for (const int index : parked) {
    bytes += slots_[index].parked->bytes();
    if (bytes > options_.parking_bytes) slots_[index].parked.reset();
  }
}

// Needs no mutex, since only the loader's thread changes what it reads.
void ModelSet::fit_ram_budget(std::optional<int> loading) {
  RamBudget* budget = options_.engine.ram_budget.get();
  if (budget == nullptr) return;
  std::vector<const Plan*> plans;
  for (int index = 0; index < size(); ++index) {
    if (slots_[index].is_loaded || index == loading) plans.push_back(&slots_[index].offer.plan);
  }
  budget->set_room(room_for_ram_tier(plans, budget->most_bytes(), options_.capacity));
}

void ModelSet::note_engine_failure(int index, const std::string& message) {
  if (!have_files_changed(*slots_[index].offer.file_watch)) return options_.engine.on_failure(message);
  log::error("{} has failed: {}", name(index), message);
  const std::scoped_lock lock(usage_->mutex);
  slots_[index].is_broken = true;
  slots_[index].failed_at = Clock::now();
  usage_->changed.notify_all();
}

}  // namespace stoker
