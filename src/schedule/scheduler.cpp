#include "schedule/scheduler.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace stoker {
namespace {

// Patience and protection run out as steps go by, so admission is tried this often even if nothing has
// changed.
constexpr int kStepsBetweenAdmissions = 4;

}  // namespace

Scheduler::Scheduler(const StepLimits& limits, PromptShare prompt_share, const PerKind<TierLimits>& tiers)
    : limits_(limits), pacer_(prompt_share), cache_(limits, tiers) {
  STOKER_CHECK(limits.tokens >= limits.sequences && limits.samples >= limits.sequences);
  STOKER_CHECK(limits.states == 0 || limits.states >= limits.sequences + 2);
  const PagedGroup* pool = cache_.tightest_pool(limits.sequence_length);
  STOKER_CHECK(!pool || pool->capacity() >= pool->pages_needed(limits.sequence_length));
  for (int slot = limits.sequences - 1; slot >= 0; --slot) free_slots_.push_back(slot);
}

void Scheduler::add(SequencePtr sequence) {
  if (sequence->next_sample == sequence->end) {
    events_.push_back({sequence->id, {.finish = FinishReason::kLength}});
    return;
  }
  open_.emplace(sequence->id, sequence.get());
  waiting_.push(std::move(sequence));
  may_admit_ = true;
}

void Scheduler::abort(RequestId id, FinishReason reason, std::string error) {
  const auto found = open_.find(id);
  if (found != open_.end()) emit(*found->second, {.finish = reason, .error = std::move(error)});
}

void Scheduler::receive(const PerKind<Completions>& completions) {
  for (const EntryKind kind : kEntryKinds) {
    cache_.tiers(kind).receive(completions[kind]);
    // Transfers may have held pages, and a prompt may have waited for the disk.
    if (!completions[kind].finished.empty() || completions[kind].found_on_disk) may_admit_ = true;
  }
}

const Step& Scheduler::schedule() {
  cache_.begin_step();
  has_preempted_ = false;
  awaits_mask_ = nullptr;
  awaits_input_ = false;
  step_.chunks.clear();
  in_flight_.emplace_back();
  if (offer_to_repairer(Repairer::Turn::kBeforeAdmission)) return step_;
  if (std::exchange(may_admit_, false) || totals_.steps % kStepsBetweenAdmissions == 0) admit_waiting();
  if (offer_to_repairer(Repairer::Turn::kBeforeTokens)) return step_;
  schedule_tokens();
  if (step_.chunks.empty() && !offer_to_repairer(Repairer::Turn::kIdle)) in_flight_.pop_back();
  return step_;
}

bool Scheduler::offer_to_repairer(Repairer::Turn turn) {
  if (repairer_) repairer_->plan(turn, step_);
  return !step_.chunks.empty();
}

Scheduler::Budget Scheduler::whole_budget() const {
  return {.tokens = limits_.tokens,
          .extra_samples = limits_.samples - static_cast<int>(running_.size()),
          .histories = limits_.histories};
}

void Scheduler::schedule_tokens() {
  step_.first_layer = 0;
  budget_ = whole_budget();
  std::vector<SequencePtr> prefills = schedule_decodes();
  if (!prefills.empty()) schedule_prefills(std::move(prefills));
  preempt_failed_resumptions();
  cache_.write_ahead();
}

// Returns whether the sequence can be computed now.
bool Scheduler::match_prefix(Sequence& sequence) {
  const int known = std::max(sequence.state.computed, sequence.computed_before_preemption);
  const PerTier<int> found = cache_.match(sequence.state, sequence.reusable());
  // A prefix's later pages lie in the lower tiers.
  int new_tokens = std::max(sequence.state.computed - known, 0);
  for (const Tier tier : std::views::reverse(kTiers)) {
    const int tokens = std::min(found[tier], new_tokens);
    sequence.cached_tokens[tier] += tokens;
    new_tokens -= tokens;
  }
  return can_compute(sequence);
}

bool Scheduler::can_compute(Sequence& sequence) {
  return !cache_.must_wait(sequence.state) && !(repairer_ && repairer_->holds_back(sequence));
}

// Returns the sequences that have more to do than decode, oldest first.
std::vector<Scheduler::SequencePtr> Scheduler::schedule_decodes() {
  const std::vector<Draft> drafts = ask_drafter();
  const auto decode = [&](const SequencePtr& sequence) {
    const auto draft = std::ranges::find(drafts, sequence->id, &Draft::id);
    if (draft == drafts.end() || !schedule_verification(sequence, draft->guesses))
      schedule_chunk(sequence, 1);
  };
  std::vector<SequencePtr> prefills;
  for (size_t i = 0; i < running_.size();) {
    const SequencePtr sequence = running_[i];
    if (sequence->is_decoding()) {
      if (!sequence->is_verifying() && can_compute(*sequence) && make_room(i)) decode(sequence);
    } else if (sequence->remaining() > 0 && match_prefix(*sequence) && make_room(i)) {
      prefills.push_back(sequence);
    }
    if (sequence->slot >= 0) ++i;  // Otherwise it has given way, and the next has moved up.
  }
  return prefills;
}

// A step is full unless somebody waits for its end: a stream, or a short prompt beside a long one.
int Scheduler::prompt_budget(std::span<const SequencePtr> prefills) {
  if (!keeps_state(limits_)) return budget_.tokens;
  const int decode_rows = limits_.tokens - budget_.tokens;
  int context = 0;
  for (const SequencePtr& sequence : prefills) context = std::max(context, sequence->state.computed);
  const int share = std::min(pacer_.prompt_share(decode_rows, context), budget_.tokens);
  if (decode_rows > 0) return pacer_.take_decode_only_turn(share) ? 0 : share;

  const auto [shortest, longest] = std::ranges::minmax(prefills, {}, &Sequence::remaining);
  constexpr int kSharesOfALongPrompt = 4;
  const bool has_long = longest->remaining() > std::min(budget_.tokens, kSharesOfALongPrompt * share);
  const bool is_awaited = awaits_mask_ || (shortest->remaining() <= share && has_long);
  return is_awaited ? share : budget_.tokens;
}

// The request with the least left to read goes first, so that neither a long prompt nor many short ones of
// one request hold up a short one. Half of the budget is kept for the oldest, so that short ones cannot
// starve it.
void Scheduler::schedule_prefills(std::vector<SequencePtr> prefills) {
  budget_.tokens = prompt_budget(prefills);
  const Sequence* oldest = prefills.front().get();
  int kept = oldest->remaining();
  if (keeps_state(limits_)) kept = std::min(kept, divide_up(budget_.tokens, 2));
  std::map<RequestId, int64_t> remaining_by_group;
  for (const SequencePtr& sequence : prefills) remaining_by_group[sequence->group] += sequence->remaining();
  std::ranges::stable_sort(prefills, {}, [&](const SequencePtr& sequence) {
    return std::pair(remaining_by_group[sequence->group], sequence->remaining());
  });
  for (const SequencePtr& sequence : prefills) {
    if (sequence.get() == oldest) kept = 0;
    if (!match_prefix(*sequence)) continue;  // An earlier chunk of this step may compute the same tokens.
    const int affordable = cache_.affordable_length(sequence->state) - sequence->state.computed;
    schedule_chunk(sequence, std::min(budget_.tokens - kept, affordable));
  }
  may_admit_ = true;  // A waiting request may be able to share the new pages.
}

// Where the sequence's next chunk has to end. If that is not beyond its start, it has none in this step.
int Scheduler::chunk_end(const SequencePtr& sequence, int most_tokens) {
  const int start = sequence->state.computed;
  const int target = sequence->target();
  const int wanted = std::min(target, start + most_tokens);
  int end = sequence->embeddings.claim(start, wanted);
  // All or nothing, as a GPU's rounding depends on where chunks end.
  if (prefetcher_ && target - start > 1 &&
      !sequence->prefetch.is_ready(*prefetcher_, sequence->tokens, {start, wanted - start}, limits_.tokens,
                                   sequence->group)) {
    end = start;
  }
  if (end < wanted) awaits_input_ = true;
  if (!keeps_state(limits_) && end < target) return start;
  if (sequence->request.want != Want::kTokens) return end;

  end = std::min(end, sequence->next_sample + budget_.extra_samples);
  if (sequence->needs_history && budget_.histories == 0) end = std::min(end, target - 1);
  if (end == target && !sequence->has_mask() &&
      !(sequence->is_decoding() && sequence->expects_mask_in_time())) {
    awaits_mask_ = sequence;
    --end;
  }
  return end;
}

void Scheduler::schedule_chunk(const SequencePtr& sequence, int most_tokens) {
  const int start = sequence->state.computed;
  const int end = chunk_end(sequence, most_tokens);
  if (end <= start) return;

  Chunk& chunk = add_chunk(*sequence, end - start, 0);
  if (start < std::ssize(sequence->tokens))
    chunk.tokens = std::span(sequence->tokens).subspan(start, end - start);
  if (end < std::ssize(sequence->tokens)) chunk.next_token = sequence->tokens[end];
  chunk.embeddings = sequence->embeddings.rows_between(start, end);
  chunk.samples = std::max(end + 1 - sequence->next_sample, 0);
  if (chunk.samples == 0) return;

  chunk.want = sequence->request.want;
  chunk.segments = sequence->request.segments;
  const bool with_history = end >= sequence->prompt_length && std::exchange(sequence->needs_history, false);
  in_flight_.back().push_back({sequence, sequence->next_sample, chunk.samples, with_history});
  sequence->next_sample += chunk.samples;
  if (chunk.want == Want::kTokens) budget_.extra_samples -= chunk.samples - 1;
  if (with_history) --budget_.histories;
}

Chunk& Scheduler::add_chunk(Sequence& sequence, int rows, int tentative) {
  Chunk& chunk = step_.chunks.emplace_back(cache_.extend(sequence.state, rows, tentative));
  chunk.slot = sequence.slot;
  chunk.earlier_tokens =
      std::span(sequence.tokens).first(std::min<size_t>(chunk.start, sequence.tokens.size()));
  chunk.image_grids = sequence.embeddings.grids();
  budget_.tokens -= rows + tentative;
  const bool is_progress = sequence.state.computed > sequence.computed_before_preemption;
  if (is_progress && sequence.protected_steps > 0) --sequence.protected_steps;
  return chunk;
}

EngineStatistics Scheduler::statistics() const {
  EngineStatistics statistics = totals_;
  statistics.running = static_cast<int>(running_.size());
  statistics.waiting = waiting_.size();
  for (const EntryKind kind : kEntryKinds) {
    statistics.held[kind] = cache_.tiers(kind)[Tier::kPool].held_count();
    for (const Tier tier : kTiers) {
      statistics.tiers[tier].capacity[kind] = cache_.tiers(kind)[tier].capacity();
      statistics.tiers[tier].filled[kind] = cache_.tiers(kind)[tier].filled_count();
    }
  }
  for (const Tier tier : kTiers) statistics.tiers[tier].hit_snapshots = cache_.snapshot_hits(tier);
  return statistics;
}

}  // namespace stoker
