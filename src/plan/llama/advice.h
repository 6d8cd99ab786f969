#pragma once

#include "plan/llama/fit.h"
#include "plan/report.h"

namespace stoker::llama {

// Notes on where a model's experts will lie, and on settings that would serve them better.
void advise_on_experts(const UsageModel& model, const Fitted& fitted, bool has_fit, MemoryReport& report);

}  // namespace stoker::llama
