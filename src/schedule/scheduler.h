#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "schedule/displacement.h"
#include "schedule/drafter.h"
#include "schedule/fair_queue.h"
#include "schedule/repairer.h"
#include "schedule/request.h"
#include "schedule/sequence.h"
#include "schedule/statistics.h"
#include "schedule/step_pacer.h"
#include "state/state_cache.h"
#include "step/step.h"

namespace stoker {

struct AddressedEvent {
  RequestId id;
  GenerationEvent event;
};

// Decides what each step computes. It has no threads, clock or device. A step that is not empty goes through
// `schedule`, `samples` and `update`; the next may be scheduled between the last two.
class Scheduler {
 public:
  using SequencePtr = std::shared_ptr<Sequence>;

  Scheduler(const StepLimits& limits, PromptShare prompt_share, const PerKind<TierLimits>& tiers = {});

  // Either may be null. A drafter is used up to `limits.tentative` rows deep. It rests while there is a
  // repairer, and while more than `limits.drafting` sequences run.
  void set_prefetcher(Prefetcher* prefetcher) { prefetcher_ = prefetcher; }  // Prompts then wait for it.
  void set_drafter(Drafter* drafter) { drafter_ = drafter; }
  void set_repairer(Repairer* repairer) { repairer_ = repairer; }

  // As SpeculationOptions::synthetic_length.
  void set_synthetic_length(std::optional<double> tokens) { synthetic_length_ = tokens; }

  void add(SequencePtr sequence);

  // Ends an open request, and frees its slot and pages at once.
  void abort(RequestId id, FinishReason reason, std::string error = {});

  // Sends all running sequences back to the queue. No step may be in flight.
  void preempt_all();

  bool has_work() const { return !running_.empty() || !waiting_.empty(); }

  // Whether the step in flight should end before the next is scheduled, since guesses follow from its tokens.
  bool needs_results() const;

  // The step must be run. It is valid until sequences are next added, aborted, scheduled or updated.
  const Step& schedule();

  // Whether that has preempted a sequence. Then the next step may have work even if this one is empty.
  bool has_preempted() const { return has_preempted_; }

  // The constraints whose masks the step last scheduled will sample with.
  std::vector<TokenConstraint*> needed_masks() const;

  // A constraint whose mask has kept a running sequence out of that step, if there is one.
  TokenConstraint* missing_mask() const;

  // Whether a running sequence could not go on in that step, because its embeddings are still being made or
  // fetched.
  bool awaits_input() const { return awaits_input_; }

  // For the step last scheduled, and valid as long as a step is. It waits for no mask: a sequence whose mask
  // is late is preempted, and computes its last token again.
  std::span<const SampleRequest> samples();

  // Takes the result of the oldest step.
  void update(StepResult result);

  // For any step but a repair.
  void note_time(const StepLoad& load, Seconds took);

  void receive(const PerKind<Completions>& completions);
  void reset_cache(TenantId tenant = kSoleTenant) { cache_.reset(tenant); }
  void begin_flush() { cache_.begin_flush(); }

  std::vector<AddressedEvent> take_events();
  EngineStatistics statistics() const;
  const StepLimits& limits() const { return limits_; }
  std::span<const SequencePtr> running() const { return running_; }
  const StateCache& cache() const { return cache_; }
  StateCache& cache() { return cache_; }
  StepPacer& pacer() { return pacer_; }
  Tiers& tiers(EntryKind kind) { return cache_.tiers(kind); }

 private:
  // What one chunk will return: samples or hidden rows, for consecutive positions.
  struct PendingOutput {
    SequencePtr sequence;
    int first_position;
    int count;
    bool with_history = false;
    bool verifies = false;  // All its rows but the first are guesses.
    bool is_void = false;   // Its mask was late.

    bool wants_tokens() const { return sequence->request.want == Want::kTokens; }
    bool needs_mask() const;
  };

  // What is left of the step that is being scheduled.
  struct Budget {
    int tokens;
    int extra_samples;  // Beyond the one that each running sequence may have.
    int histories;
  };

  // scheduler_admission.cpp: who runs.
  Occupancy occupancy(const Sequence& claimant) const;
  void admit_waiting();
  bool try_start(Sequence& sequence);
  bool displace_for(Sequence& claimant);
  bool make_room(size_t index);
  void preempt(Sequence& sequence);
  void preempt_failed_resumptions();
  void release(Sequence& sequence);

  // scheduler.cpp: the chunks of a step.
  bool offer_to_repairer(Repairer::Turn turn);
  bool match_prefix(Sequence& sequence);
  bool can_compute(Sequence& sequence);
  Budget whole_budget() const;
  void schedule_tokens();
  std::vector<SequencePtr> schedule_decodes();
  int prompt_budget(std::span<const SequencePtr> prefills);
  void schedule_prefills(std::vector<SequencePtr> prefills);
  int chunk_end(const SequencePtr& sequence, int most_tokens);
  void schedule_chunk(const SequencePtr& sequence, int most_tokens);
  Chunk& add_chunk(Sequence& sequence, int rows, int tentative);

  // scheduler_drafts.cpp: speculative decoding.
  int room_for_guesses(const Sequence& sequence, const Budget& budget) const;
  std::vector<Draft> ask_drafter() const;
  bool schedule_verification(const SequencePtr& sequence, std::span<const TokenId> guesses);
  void receive_verification(const PendingOutput& pending, std::span<ScoredToken> samples);
  void force_acceptance(std::span<ScoredToken> samples);

  // scheduler_results.cpp: from samples to events.
  void receive_tokens(Sequence& sequence, int first_position, std::span<ScoredToken> tokens);
  void receive_hidden(const PendingOutput& pending, std::vector<float> hidden);
  void fail_for_nan(Sequence& sequence);
  void count_prompt(const Sequence& sequence);
  void emit(Sequence& sequence, GenerationEvent event);

  StepLimits limits_;
  StepPacer pacer_;
  StateCache cache_;
  Drafter* drafter_ = nullptr;
  Repairer* repairer_ = nullptr;
  std::optional<double> synthetic_length_;
  double synthetic_credit_ = 0;  // The fraction of a token that is still due.

  std::vector<int> free_slots_;
  std::unordered_map<RequestId, Sequence*> open_;  // All that wait or run.
  FairQueue waiting_;
  std::vector<SequencePtr> running_;  // Oldest first.
  bool may_admit_ = false;            // Something has changed since admission last stopped.
  bool has_preempted_ = false;

  Step step_;
  Budget budget_{};
  SequencePtr awaits_mask_;  // A sequence that was left out of the step for that reason.
  bool awaits_input_ = false;
  Prefetcher* prefetcher_ = nullptr;
  std::vector<SampleRequest> samples_;
  std::deque<std::vector<PendingOutput>> in_flight_;  // For each step, oldest first.

  std::vector<AddressedEvent> events_;
  EngineStatistics totals_;
};

}  // namespace stoker
