#include <algorithm>
#include <utility>

#include "base/error.h"
#include "schedule/scheduler.h"

// Which sequences run: admission, and preemption when slots or pages are short.
namespace stoker {
namespace {

// At most this many short requests run ahead of one that waits for pages, or it would seldom find them free.
constexpr int kMostPassers = 16;

}  // namespace

Occupancy Scheduler::occupancy(const Sequence& claimant) const {
  return {.queue = waiting_,
          .running = running_,
          .pool = cache_.tightest_pool(claimant.target()),
          .step = totals_.steps};
}

// Admission ends with the first displacement, because the last token of whoever was displaced may still be on
// the device.
void Scheduler::admit_waiting() {
  if (waiting_.empty()) return;
  Sequence* head = waiting_.head(cache_);
  while (head != nullptr && try_start(*head)) head = waiting_.head(cache_);
  if (head == nullptr) return;
  if (!head->blocked_since) head->blocked_since = totals_.steps;
  if (displace_for(*head)) return;

  for (int passers = count_passers(occupancy(*head)); passers < kMostPassers && !has_preempted_; ++passers) {
    Sequence* passer = waiting_.short_behind(*head);
    if (passer == nullptr || !(try_start(*passer) || displace_for(*passer))) return;
    passer->has_passed = true;
  }
}

bool Scheduler::try_start(Sequence& sequence) {
  if (free_slots_.empty()) return false;
  // With no page to spare for each of the others, the newcomer would be preempted again at once.
  const int spare_pages = static_cast<int>(running_.size());
  if (!cache_.admit(sequence.state, sequence.target(), sequence.reusable(), spare_pages)) return false;
  match_prefix(sequence);
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  sequence.needs_history = sequence.request.sampling.has_penalties();
  sequence.has_passed = false;
  // One that has waited long for its pages does not lose them at once to those that it took them from.
  if (std::exchange(sequence.blocked_since, std::nullopt) && !sequence.is_short()) {
    sequence.protected_steps = kProtectedSteps;
  }
  running_.push_back(waiting_.start(sequence));
  return true;
}

// Returns whether anybody has given way.
bool Scheduler::displace_for(Sequence& claimant) {
  do {
    Sequence* donor = free_slots_.empty() ? slot_donor(claimant, occupancy(claimant))
                                          : page_donor(claimant, occupancy(claimant));
    if (donor == nullptr) break;
    donor->protected_steps = kProtectedSteps;
    preempt(*donor);
    ++totals_.preemptions;
    may_admit_ = true;
  } while (!try_start(claimant));
  return has_preempted_;
}

// Only younger sequences give way, or at last this one. So the oldest always gets on, and no chunk that is
// in the step already is taken back.
bool Scheduler::make_room(size_t index) {
  Sequence& sequence = *running_[index];
  while (sequence.slot >= 0 && !cache_.reserve(sequence.state, sequence.target())) {
    preempt(growth_donor(index, occupancy(sequence)));
    ++totals_.preemptions;
  }
  return sequence.slot >= 0;
}

void Scheduler::preempt(Sequence& sequence) {
  sequence.note_preemption();
  cache_.note_preemption(sequence.state);
  release(sequence);
  const auto found = std::ranges::find(running_, sequence.id, &Sequence::id);
  waiting_.push_preempted(std::move(*found));
  running_.erase(found);
  has_preempted_ = true;
}

void Scheduler::preempt_all() {
  STOKER_CHECK(in_flight_.empty());
  while (!running_.empty()) preempt(*running_.back());
  may_admit_ = true;
}

// Their next admission finds them a shorter prefix to resume from.
void Scheduler::preempt_failed_resumptions() {
  for (size_t i = running_.size(); i-- > 0;) {
    if (!running_[i]->state.resumption.has_failed) continue;
    preempt(*running_[i]);
    may_admit_ = true;
  }
}

void Scheduler::release(Sequence& sequence) {
  cache_.release(sequence.state);
  sequence.embeddings.release();
  free_slots_.push_back(std::exchange(sequence.slot, -1));
}

}  // namespace stoker
