#include "schedule/pipeline.h"

#include "base/error.h"

namespace stoker {

void Pipeline::advance() {
  const Step& step = scheduler_.schedule();
  const bool started = !step.chunks.empty();
  STOKER_CHECK(started || in_flight_ || !scheduler_.has_requests());
  report_();

  if (started) executor_.run_layers(step);
  if (in_flight_) collect();
  if (!started) return;

  // Only now, because masks depend on the tokens just collected.
  executor_.sample(scheduler_.draws());
  in_flight_ = true;
  if (!executor_.is_asynchronous()) collect();
}

void Pipeline::collect() {
  scheduler_.update(executor_.collect());
  in_flight_ = false;
  report_();
}

}  // namespace stoker
