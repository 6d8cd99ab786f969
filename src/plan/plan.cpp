#include "plan/plan.h"

#include <algorithm>
#include <limits>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/ids.h"
#include "base/units.h"

namespace stoker {
namespace {

struct StepDefaults {
  int sequences;
  int tokens;
  int prefill_beside_decodes;
};

// A GPU reads 4,096 tokens in about a tenth of a second. A CPU needs that for a few dozen, so its steps are
// no larger than its products need to be efficient, and smaller still while users wait for their next token.
constexpr StepDefaults kGpuSteps{.sequences = 256, .tokens = 4096, .prefill_beside_decodes = 4096};
constexpr StepDefaults kCpuSteps{.sequences = 128, .tokens = 512, .prefill_beside_decodes = 128};

// Keeps every count of rows times a row's width within an int.
constexpr int kMostStepTokens = 32768;
constexpr int kMostSequences = 4096;

// Less than this is of no use, unless it is asked for.
constexpr int kLeastDefaultContext = 256;

// For what no plan sees: recorded graphs, libraries' own buffers, requests.
uint64_t margin(const DeviceMemory& memory) { return std::min(memory.bytes / 10, kGiB); }

void check_range(const char* flag, std::optional<int> value, int least, int most) {
  if (value && (*value < least || *value > most)) {
    fail("{} is {}, but must be from {} to {}.", flag, *value, least, format_count(most));
  }
}

void choose_step_sizes(Plan& plan, const StepDefaults& defaults, const PlanOptions& options) {
  const std::optional<int>& tokens = options.max_num_batched_tokens;
  check_range("--max-num-seqs", options.max_num_seqs, 1, kMostSequences);
  check_range("--max-num-batched-tokens", tokens, 1, kMostStepTokens);
  plan.max_num_seqs =
      options.max_num_seqs.value_or(std::min(defaults.sequences, tokens.value_or(defaults.sequences)));
  plan.max_num_batched_tokens = tokens.value_or(std::max(defaults.tokens, plan.max_num_seqs));
  plan.max_prefill_beside_decodes = tokens.value_or(defaults.prefill_beside_decodes);
  if (plan.max_num_batched_tokens < plan.max_num_seqs) {
    fail(
        "--max-num-batched-tokens is {}, but each of {} sequences (--max-num-seqs) needs a token in every "
        "step. "
        "Raise the one or lower the other.",
        plan.max_num_batched_tokens, plan.max_num_seqs);
  }
}

std::string describe_budget(const Plan& plan, const DeviceMemory& memory) {
  return fmt::format("Of {} of {}, weights take {}, working buffers {} and the margin {}",
                     format_size(memory.bytes), memory.is_gpu ? "free GPU memory" : "RAM",
                     format_size(plan.weight_bytes), format_size(plan.working_bytes),
                     format_size(margin(memory)));
}

// `room` is all that the pool could have.
uint64_t choose_pool_bytes(const Plan& plan, uint64_t room, const DeviceMemory& memory,
                           const PlanOptions& options) {
  const std::optional<uint64_t>& given = options.kv_cache_memory_bytes;
  if (!given) return memory.is_gpu ? room : std::min(room, memory.bytes / 4);
  if (*given > room) {
    fail("--kv-cache-memory-bytes is {}, but at most {} ({} bytes) fit. {}. Lower it, or leave it out.",
         format_size(*given), format_size(room), room, describe_budget(plan, memory));
  }
  return *given;
}

void fit_context(Plan& plan, const Footprint& model, const PlanOptions& options) {
  const int64_t pool_tokens = int64_t{plan.kv_pages} * kPageTokens;
  if (plan.max_model_len <= pool_tokens) return;
  const std::string needed = format_size(divide_up(plan.max_model_len, kPageTokens) * model.page_bytes);
  if (options.max_model_len) {
    fail(
        "--max-model-len {} needs {} of KV cache, but there is {}, for {} tokens. Lower it, or set a larger "
        "--kv-cache-memory-bytes if memory allows.",
        plan.max_model_len, needed, format_size(plan.kv_bytes), format_count(pool_tokens));
  }
  plan.notes.push_back(fmt::format(
      "The model's context of {} tokens would need {} of KV cache, so the context is {} tokens. See "
      "--kv-cache-memory-bytes and --max-model-len.",
      format_count(plan.max_model_len), needed, format_count(pool_tokens)));
  plan.max_model_len = static_cast<int>(pool_tokens);
}

}  // namespace

Plan make_plan(const Footprint& model, const DeviceMemory& memory, const PlanOptions& options) {
  if (options.max_model_len > model.context_length) {
    fail("--max-model-len is {}, but the model's context is {} tokens. Lower it, or leave it out.",
         format_count(*options.max_model_len), format_count(model.context_length));
  }
  check_range("--max-model-len", options.max_model_len, 2, model.context_length);
  if (options.kv_cache_memory_bytes.value_or(model.page_bytes) < model.page_bytes) {
    fail(
        "--kv-cache-memory-bytes is {} bytes, but one page of {} tokens takes {}. Give a size such as "
        "512MiB.",
        format_count(*options.kv_cache_memory_bytes), kPageTokens, format_size(model.page_bytes));
  }

  Plan plan{.max_model_len = options.max_model_len.value_or(model.context_length),
            .weight_bytes = model.weight_bytes};
  choose_step_sizes(plan, memory.is_gpu ? kGpuSteps : kCpuSteps, options);
  plan.working_bytes = model.working_bytes(plan);

  const uint64_t taken = plan.weight_bytes + plan.working_bytes + margin(memory);
  const uint64_t room = memory.bytes - std::min(taken, memory.bytes);
  const uint64_t pool_bytes = room > 0 ? choose_pool_bytes(plan, room, memory, options) : 0;
  plan.kv_pages =
      static_cast<int>(std::min<uint64_t>(pool_bytes / model.page_bytes, std::numeric_limits<PageId>::max()));
  plan.kv_bytes = plan.kv_pages * model.page_bytes;

  const bool sizes_given = options.kv_cache_memory_bytes || options.max_model_len;
  const int least_tokens = sizes_given ? 1 : std::min(kLeastDefaultContext, plan.max_model_len);
  if (plan.kv_pages < divide_up(least_tokens, kPageTokens)) {
    fail(
        "The model does not fit. {}, which leaves {} for the KV cache. Use a smaller quantisation, free some "
        "memory, or lower --max-num-batched-tokens.",
        describe_budget(plan, memory), format_size(room));
  }

  plan.notes.push_back(fmt::format("{}. The KV cache gets {}, for {} tokens.", describe_budget(plan, memory),
                                   format_size(plan.kv_bytes),
                                   format_count(static_cast<uint64_t>(plan.kv_pages) * kPageTokens)));
  fit_context(plan, model, options);
  plan.notes.push_back(fmt::format("Up to {} requests run at once, with {} tokens each and {} in a step.",
                                   format_count(plan.max_num_seqs), format_count(plan.max_model_len),
                                   format_count(plan.max_num_batched_tokens)));
  return plan;
}

}  // namespace stoker
