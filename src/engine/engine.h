#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/units.h"
#include "engine/load.h"
#include "plan/plan.h"
#include "plan/sharing.h"
#include "progressive/progression.h"
#include "schedule/request.h"
#include "schedule/statistics.h"
#include "state/tiers/parked_cache.h"

namespace stoker {

// Runs on the engine's thread, where every request waits for it: hand the event on and return. It may call
// `submit`, `cancel` and `statistics`, and must not throw.
using EventCallback = std::function<void(GenerationEvent)>;

struct EngineOptions {
  int max_waiting_requests = 4096;  // Open requests beyond the plan's max_num_seqs.
  // Called once, on the engine's thread, if the device fails, also while idle. All open requests have ended
  // with kError and this message by then, and no more are accepted.
  std::function<void(const std::string& message)> on_failure;
  bool switches_stages_manually = false;
  std::shared_ptr<const ParkedCache> parked_cache;  // From the same model's last engine, to start with.
  std::shared_ptr<RamBudget> ram_budget;            // If the RAM tier is shared with other models.
};

enum class Refusal { kQueueFull, kStopped };

struct Submission {
  RequestId id = 0;
  std::optional<Refusal> refusal;  // If set, no event follows.
};

// Tokens in, events out, on a thread of its own that sleeps while there is no work. Safe from any thread.
class Engine {
 public:
  explicit Engine(LoadedModel model, EngineOptions options = {});
  ~Engine();  // Stops without grace.

  const Plan& plan() const;

  ImageEncoder* image_encoder() const;  // Null unless the plan has one.

  // Events may arrive before this returns. Throws Error for an empty or too long prompt, a token outside the
  // vocabulary, embeddings that do not fit the prompt, or too many biases or log-probabilities.
  Submission submit(GenerationRequest request, EventCallback on_event);

  // Ends the request with kCancelled within a step. Does nothing if it has ended.
  void cancel(RequestId id);

  // Reflects at least all events that have been delivered.
  EngineStatistics statistics() const;

  // Removes a tenant's entries from every tier, and returns when their files are gone. Its open requests go
  // on, and leave nothing cached. Throws Error if files stay, or if the engine has stopped.
  void reset_prefix_cache(TenantId tenant = kSoleTenant);

  // Switches to the next stage of a progressive start, waiting for it if it has not been fetched. Throws
  // Error unless switches are manual and there is such a stage, or if it cannot be read.
  StageSwitch next_stage(bool keeps_cache);

  // Why a later stage has not arrived, from its first failure until a retry succeeds.
  std::optional<std::string> load_error() const;

  // Refuses new requests, gives the open ones `grace` to finish, and ends the rest with kShutdown. Returns
  // after the last event, and once the cache is on disk. A second call may shorten the wait of the first.
  void stop(Seconds grace = Seconds(0));

  // After `stop`: a copy of what was used last in the pools. Null if the engine has failed. Throws Error.
  std::unique_ptr<ParkedCache> park_cache(uint64_t most_bytes);

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace stoker
