#include "plan/speculation_plan.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "plan/limits.h"
#include "runner/declared_shard.h"

namespace stoker {
namespace {

using Mode = SpeculationOptions::Mode;

// Recurrent layers log each guess's row, which takes megabytes in a large model.
constexpr int kUsualGuesses = 15;
constexpr int kUsualRecurrentGuesses = 7;

// A GPU has far more arithmetic for each byte of weights than a CPU. Each further token needs experts of its
// own.
constexpr double kGpuDoublingRows = 32;
constexpr double kGpuExpertsDoublingRows = 8;
constexpr double kCpuDoublingRows = 8;
constexpr double kCpuExpertsDoublingRows = 2;

// Its few small kernels and its sampling come on top of reading the weights.
constexpr double kHeadPassOverhead = 1.3;

// Whether a plan gives up nothing that matters more than guesses. Where weights are in RAM anyway, a few more
// cost less than guesses gain.
bool is_as_good(const Plan& plan, const Plan& without) {
  return plan.report.verdict() <= without.report.verdict() &&
         (without.placement.has_ram_weights() || !plan.placement.has_ram_weights()) &&
         plan.max_model_len >= std::min(without.max_model_len, kContextBeforeSpeed);
}

// Whether it is so roomy that no plan without guesses could do better. That saves making one.
bool leaves_nothing_to_gain(const Plan& plan, const ModelSpec& spec) {
  return plan.report.verdict() == Verdict::kOk &&
         (plan.report.gpus.empty() || !plan.placement.has_ram_weights()) &&
         plan.max_model_len >= std::min(spec.context_length, kContextBeforeSpeed);
}

// With the draft head if there is room for it, else with n-grams alone, else with nothing. A refusal is
// always that of the last, so that it names the most that can fit.
Plan plan_by_room(const ModelSpec& spec, const ModelSpec& headless, int guesses,
                  const PlanWithGuesses& plan_with) {
  std::optional<Plan> plain;
  const auto has_room = [&](const Plan& plan) {
    if (plan.report.verdict() == Verdict::kRefuse) return false;
    if (leaves_nothing_to_gain(plan, spec)) return true;
    if (!plain) plain = plan_with(headless, 0);
    return is_as_good(plan, *plain);
  };
  if (!spec.draft_head.empty()) {
    try {
      if (Plan plan = plan_with(spec, guesses); has_room(plan)) return plan;
    } catch (const Error& error) {
      // The user's sizes may be just enough without the head's pages. Any other error comes again below.
      log::debug("With the draft head: {}", error.what());
    }
  }
  Plan plan = plan_with(headless, guesses);
  if (!has_room(plan)) {
    plan = plain ? *std::move(plain) : plan_with(headless, 0);
    if (plan.report.verdict() == Verdict::kRefuse) return plan;
    plan.report.note(
        "Speculative decoding is off, as its buffers have no room. --speculate ngram turns it on.");
  }
  if (!spec.draft_head.empty()) {
    plan.report.note(
        "The draft head is left out, to keep the room for layers and context. --speculate mtp loads it.");
  }
  return plan;
}

// What one token reads of a layer's weights.
uint64_t bytes_per_token(const Layer& blocks) {
  const DeclaredLayer layer(blocks);
  uint64_t bytes = 0;
  for (const Weight weight : layer.tensors()) bytes += weight->file_bytes();
  const RoutedExperts* experts = layer.experts();
  return experts ? bytes - (experts->count() - experts->used) * experts->stored->front().bytes() : bytes;
}

void estimate_costs(const ModelSpec& spec, Plan& plan) {
  const bool has_experts = DeclaredLayer(spec.layers.back()).experts() != nullptr;
  const DecodeCeiling& decode = *plan.report.decode;
  Speculation& speculation = plan.speculation;
  speculation.rounds_by_batch = plan.placement.cpu_layers < std::ssize(spec.layers);
  if (plan.placement.has_ram_weights()) {
    speculation.doubling_rows = has_experts ? kCpuExpertsDoublingRows : kCpuDoublingRows;
  } else {
    speculation.doubling_rows = has_experts ? kGpuExpertsDoublingRows : kGpuDoublingRows;
  }
  if (!speculation.uses_head) return;
  const uint64_t pass = bytes_per_token(spec.draft_head) + bytes_per_token(spec.output);
  const uint64_t step =
      decode.ram.bytes_per_token +
      decode.gpus.bytes_per_token * std::max<size_t>(plan.placement.tensor_shares.size(), 1);
  speculation.head_pass_cost = kHeadPassOverhead * static_cast<double>(pass) / static_cast<double>(step);
}

std::string describe(const Speculation& speculation) {
  const SpeculationOptions& options = speculation.options;
  const char* source = !speculation.uses_head    ? "n-grams of each request's own text"
                       : options.allows_ngrams() ? "the model's draft head and from n-grams"
                                                 : "the model's draft head";
  return fmt::format("Speculative decoding drafts {}{} token{} a step, from {}. See --speculate.",
                     options.tokens ? "" : "up to ", speculation.most_guesses,
                     speculation.most_guesses == 1 ? "" : "s", source);
}

}  // namespace

Plan plan_speculation(const ModelSpec& spec, const SpeculationOptions& options,
                      const PlanWithGuesses& plan_with) {
  if (spec.pooler) return plan_with(spec, 0);
  if (options.mode == Mode::kDraftHead && spec.draft_head.empty()) {
    fail("--speculate mtp needs a draft head. {} Use --speculate auto.",
         spec.draft_head_fault.empty() ? "This model has none; --mtp-file names one in a file of its own."
                                       : spec.draft_head_fault);
  }
  ModelSpec headless = spec;
  headless.draft_head.clear();
  if (options.mode == Mode::kOff) return plan_with(headless, 0);

  const bool is_recurrent =
      DeclaredShard(headless, whole_model(spec)).state_sizes(KvType::kHalf).state_bytes > 0;
  const int guesses = options.tokens.value_or(is_recurrent ? kUsualRecurrentGuesses : kUsualGuesses);
  Plan plan = options.mode == Mode::kAuto ? plan_by_room(spec, headless, guesses, plan_with)
                                          : plan_with(options.allows_head() ? spec : headless, guesses);
  if (plan.speculation.most_guesses == 0) return plan;

  plan.speculation.options = options;
  estimate_costs(spec, plan);
  plan.report.note(describe(plan.speculation));
  if (options.allows_head() && !spec.draft_head_fault.empty())
    plan.report.note("The draft head is left out. " + spec.draft_head_fault);
  if (options.synthetic_length) {
    plan.report.warn(
        "With --speculate-synthetic, replies are not the model's. Use it only to measure speed.");
  }
  return plan;
}

}  // namespace stoker
