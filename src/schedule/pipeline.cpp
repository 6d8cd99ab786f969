#include "schedule/pipeline.h"

#include <algorithm>

#include "base/error.h"

namespace stoker {
namespace {

// The longest that the engine idles for masks, before it turns to other requests. It is about the time that a
// thread may need to get a core.
constexpr Seconds kMaskPatience{0.002};

}  // namespace

// Transfers and steps run in no order with each other. But the transfers that are planned with a step never
// touch its pages, so they only have to wait for the step before.
void Pipeline::advance() {
  if (in_flight_ && scheduler_.needs_results()) collect();
  if (mover_ && !scheduler_.cache().is_closed()) scheduler_.receive(mover_->poll());
  const Step& step = scheduler_.schedule();
  is_busy_ = !step.chunks.empty() || in_flight_ || scheduler_.has_preempted() ||
             scheduler_.missing_mask() != nullptr;
  STOKER_CHECK(is_busy_ || !scheduler_.has_work() || scheduler_.cache().expects_completions() ||
               scheduler_.awaits_input());
  report_();

  if (!in_flight_) start_transfers();
  if (!in_flight_ && step.chunks.empty() && scheduler_.missing_mask() != nullptr) {
    scheduler_.missing_mask()->await_mask(kMaskPatience);
  }
  const auto started = step.chunks.empty() ? std::nullopt : std::optional(run_layers(step));
  if (in_flight_) {
    collect();
    start_transfers();
  }
  if (!started) return;

  // Only now, because masks depend on the tokens just collected.
  await_masks();
  executor_.sample(scheduler_.samples());
  in_flight_ = started;
  if (!executor_.is_asynchronous()) collect();
}

void Pipeline::drain() {
  if (in_flight_) collect();
}

Seconds Pipeline::expected_time() const {
  return in_flight_ ? scheduler_.pacer().expected_time(in_flight_->load) : Seconds(0);
}

Pipeline::RunningStep Pipeline::run_layers(const Step& step) {
  for (const EntryKind kind : kEntryKinds) {
    if (mover_) mover_->await_saves(kind, scheduler_.tiers(kind).awaited_saves());
  }
  const RunningStep running{.load = StepLoad::of(step), .is_repair = step.first_layer > 0, .start = now_()};
  executor_.run_layers(step);
  return running;
}

// While a device runs the layers, waiting costs the other requests nothing.
void Pipeline::await_masks() {
  const Seconds busy = executor_.is_asynchronous() ? scheduler_.pacer().decode_time() : Seconds(0);
  const auto deadline = now_() + std::max(busy, kMaskPatience);
  for (TokenConstraint* constraint : scheduler_.needed_masks()) {
    constraint->await_mask(std::max<Seconds>(deadline - now_(), Seconds(0)));
  }
}

void Pipeline::start_transfers() {
  for (const EntryKind kind : kEntryKinds) {
    for (Transfer& transfer : scheduler_.tiers(kind).take_transfers())
      mover_->start(kind, std::move(transfer));
  }
}

void Pipeline::collect() {
  StepResult result = executor_.collect();
  const Clock::time_point start = std::max(in_flight_->start, last_end_);
  last_end_ = now_();
  const StepLoad& load = in_flight_->load;
  if (!in_flight_->is_repair) scheduler_.note_time(load, last_end_ - start);
  for (const EntryKind kind : kEntryKinds) {
    scheduler_.tiers(kind).count_computed(load.decode_rows + load.prompt_rows, last_end_ - start);
  }
  scheduler_.update(std::move(result));
  in_flight_.reset();
  report_();
}

}  // namespace stoker
