#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "generate/served_model.h"

namespace stoker {

// A model that a server offers, loaded or not.
struct OfferedModel {
  // Its `text` is null until the first load and its `engine` while it is not loaded. Its `checkpoint` is null
  // if it could not even be opened; then it is never loaded.
  std::unique_ptr<ServedModel> model;
  std::string alias;  // Another name that requests may give.
  Plan plan;
  MemoryClaim claim;

  // Gives `model` an engine, and its text if it has none. Throws Error.
  std::function<void(ServedModel& model, EngineOptions options)> load;
  std::shared_ptr<const FileWatch> file_watch;
};

struct ModelSetOptions {
  MemoryClaim capacity;
  std::optional<Seconds> idle_time;  // After this long without a request, a model is unloaded.
  uint64_t parking_bytes = 0;        // RAM for the caches of all models that are not loaded.
  std::optional<CacheFolder> cache_folder;
  EngineOptions engine;  // Its `on_failure` hears of a failed device, which all models depend on.
};

struct ModelStatus {
  std::string name;
  bool generates_text = false;
  bool reads_images = false;
  bool is_loaded = false;
  bool has_failed = false;  // Its last load has.
  uint64_t loads = 0;
  int context_length = 0;
  int max_sequences = 0;
  const ModelText* text = nullptr;        // Null until its first load.
  EngineStatistics statistics;            // The totals are over all its loads.
  std::optional<std::string> load_error;  // See Engine.
};

// Keeps a model loaded while it lives.
using ModelLease = std::shared_ptr<const ServedModel>;

// The models of one server. Loads them when requests come, on a thread of its own, and unloads others to make
// room. A model is unloaded only once its last lease has ended, and models get their turns in the order of
// the requests that wait for them. Safe from any thread.
class ModelSet {
 public:
  struct Waiter {
    // One of these two is called, on any thread, unless the waiter is dropped. They must return quickly.
    std::function<void(ModelLease)> on_loaded;
    std::function<void(const std::string& reason)> on_refused;
    std::function<bool()> has_left;
  };

  // One model that is loaded already, and stays so.
  explicit ModelSet(std::unique_ptr<ServedModel> model);
  ModelSet(std::vector<OfferedModel> models, ModelSetOptions options);
  ~ModelSet();

  int size() const;
  bool is_fixed() const { return !loader_.joinable(); }  // Whether it was made from one loaded model.

  // What never changes: these need no lease.
  const std::string& name(int index) const;
  std::optional<int> find(std::string_view name) const;
  const ModelSpec* spec(int index) const;  // Null if the model could not be opened.

  ModelStatus status(int index) const;

  // Null unless the model can take a request right now.
  ModelLease try_lease(int index);
  void await_lease(int index, Waiter waiter);
  void drop_waiters_that_left();

  // As Engine's, for all models and for the caches of those that are not loaded.
  void reset_prefix_cache(TenantId tenant);

  // Refuses all who wait, and stops the engines without grace.
  void stop();

 private:
  using Clock = std::chrono::steady_clock;
  struct Slot;
  struct Usage;

  ModelLease lease(int index);
  bool is_open(int index) const;
  std::optional<std::string> why_refused(int index) const;

  void run();
  std::optional<int> next_to_load() const;
  void close_models_in_the_way(std::optional<int> wanted);
  std::optional<int> next_to_unload(Clock::time_point& look_again) const;
  void answer_waiters(std::unique_lock<std::mutex>& lock);
  void load(int index);
  void unload(int index);
  void park_cache(Slot& slot);
  void fit_ram_budget(std::optional<int> loading);
  void note_engine_failure(int index, const std::string& message);

  const ModelSetOptions options_;
  const std::shared_ptr<Usage> usage_;  // Its mutex guards the slots' state too.
  std::vector<Slot> slots_;
  uint64_t arrivals_ = 0;
  bool is_stopping_ = false;
  std::mutex changing_;  // Held while a model loads or unloads. Guards the parked caches.
  std::jthread loader_;
};

}  // namespace stoker
