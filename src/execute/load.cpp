#include "execute/load.h"

#include <algorithm>
#include <array>
#include <utility>

#include "execute/device_executor.h"
#include "host/resources.h"

namespace stoker {
namespace {

// Scoring a prompt draws for every token, and would crawl with only a draw for each slot.
constexpr int kLeastDraws = 64;

// Each needs a row of staging memory as wide as the vocabulary, and pinning memory is slow.
constexpr int kHistoriesPerStep = 16;

StepLimits step_limits(const ModelSpec& spec, const Plan& plan) {
  return {.tokens = plan.max_num_batched_tokens,
          .sequences = plan.max_num_seqs,
          .draws = std::clamp(kLeastDraws, plan.max_num_seqs, plan.max_num_batched_tokens),
          .histories = std::min(kHistoriesPerStep, plan.max_num_seqs),
          .sequence_length = plan.max_model_len,
          .pages = plan.kv_pages,
          .vocab_size = spec.vocab_size};
}

Plan plan_for(const ModelSpec& spec, const Device& device, const PlanOptions& options) {
  const Footprint footprint{.context_length = spec.context_length,
                            .weight_bytes = weight_bytes(spec, device),
                            .page_bytes = Transformer::page_bytes(spec),
                            .working_bytes = [&](const Plan& plan) {
                              return DeviceExecutor::working_bytes(spec, device, step_limits(spec, plan));
                            }};
  const bool is_gpu = device.is_asynchronous();
  return make_plan(footprint, {is_gpu, is_gpu ? device.free_bytes() : read_ram().total}, options);
}

// A short prompt and a decode, so that the first request does not pay for loading kernels and for the first
// recording, and a device that cannot run the model fails at start-up.
void warm_up(Executor& executor) {
  const std::array<TokenId, kPageTokens> tokens{};
  const std::array<PageId, 1> pages{};
  const std::array<Draw, 1> draws{Draw{.forced = -1}};
  const StepLimits& limits = executor.limits();
  for (const int rows : {std::min({kPageTokens, limits.tokens, limits.sequence_length}), 1}) {
    executor.run_layers({{Chunk{.tokens = std::span(tokens).first(rows), .pages = pages, .draws = 1}}});
    executor.sample(draws);
    executor.collect();
  }
}

}  // namespace

LoadedModel load_model(const ModelSpec& spec, std::unique_ptr<Device> device, const PlanOptions& options) {
  Plan plan = plan_for(spec, *device, options);
  auto executor = std::make_unique<DeviceExecutor>(spec, std::move(device), step_limits(spec, plan));
  if (executor->is_asynchronous()) warm_up(*executor);
  return {std::move(plan), std::move(executor)};
}

}  // namespace stoker
