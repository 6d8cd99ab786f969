#include <algorithm>

#include "base/error.h"
#include "base/ids.h"
#include "base/units.h"
#include "plan/limits.h"
#include "plan/planner.h"

namespace stoker::planning {
namespace {

constexpr int kMostSnapshots = 16384;

void check_range(const char* flag, std::optional<int> value, int least, int most) {
  if (value && (*value < least || *value > most)) {
    fail("{} is {}, but must be from {} to {}.", flag, *value, least, format_count(most));
  }
}

void check_steps(const PlanOptions& options) {
  check_range("--max-num-seqs", options.max_num_seqs, 1, kMostSequences);
  check_range("--max-num-batched-tokens", options.max_num_batched_tokens, 1, kMostStepTokens);
  check_range("--state-snapshots", options.state_snapshots, kLeastSnapshots, kMostSnapshots);
  if (options.max_num_seqs > options.max_num_batched_tokens.value_or(kMostStepTokens)) {
    fail(
        "--max-num-batched-tokens is {}, but each of {} sequences (--max-num-seqs) needs a token in every "
        "step. Raise the one or lower the other.",
        *options.max_num_batched_tokens, *options.max_num_seqs);
  }
}

void check_holds_a_page(const char* flag, uint64_t bytes, const Footprint& model) {
  const uint64_t page_bytes = model.page_bytes + model.window_page_bytes;
  if (bytes >= page_bytes) return;
  fail("{} is {} bytes, but one page of {} tokens takes {}. Give a size such as 2GiB.", flag,
       format_count(bytes), kPageTokens, format_size(page_bytes));
}

void check_lengths(const Footprint& model, const PlanOptions& options) {
  if (options.max_model_len > model.context_length) {
    fail("--max-model-len is {}, but the model's context is {} tokens. Lower it, or leave it out.",
         format_count(*options.max_model_len), format_count(model.context_length));
  }
  check_range("--max-model-len", options.max_model_len, 2, model.context_length);
  if (options.cache_ram_bytes > 0) check_holds_a_page("--cache-ram", *options.cache_ram_bytes, model);
  if (!options.kv_cache_memory_bytes) return;
  const uint64_t pool_bytes = *options.kv_cache_memory_bytes;
  check_holds_a_page("--kv-cache-memory-bytes", pool_bytes, model);
  const Plan undecided;
  const KvPools pools(model, options, undecided);
  const uint64_t needed_bytes = pools.bytes(pools.least_pages(options.max_model_len.value_or(1)));
  if (pool_bytes < needed_bytes) {
    fail(
        "--max-model-len {} needs {} of KV cache, but --kv-cache-memory-bytes is {}, for {} tokens. "
        "Lower the one or raise the other.",
        *options.max_model_len, format_size(needed_bytes), format_size(pool_bytes),
        format_count(pools.longest_sequence(pools.pages_within(pool_bytes))));
  }
}

void check_budgets(const Machine& machine, const PlanOptions& options) {
  const size_t sizes = options.gpu_memory.size();
  if (machine.gpus.empty() || sizes <= 1 || sizes == machine.gpus.size()) return;
  fail(
      "--gpu-memory lists {} sizes, but --device names {}. Give one size for all cards or one for each: "
      "--device cuda:0,cuda:1 --gpu-memory 11.5GiB,8GiB.",
      sizes, machine.gpus.size() == 1 ? "one card" : fmt::format("{} cards", machine.gpus.size()));
}

void check_deterministic(const Footprint& model, const Machine& machine, const PlanOptions& options) {
  if (!options.deterministic) return;
  if (options.progressive)
    fail("--deterministic cannot go with --progressive, whose first replies come from a part of the model.");
  const bool has_experts = std::ranges::any_of(model.layers, &LayerExperts::count);
  if (has_experts && !machine.gpus.empty() && (options.cpu_moe || options.n_cpu_moe > 0)) {
    fail(
        "--deterministic cannot keep experts in RAM, where the size of a step decides which device computes "
        "them. Move whole layers with --n-gpu-layers, or leave the placement to Stoker.");
  }
}

}  // namespace

void check_options(const Footprint& model, const Machine& machine, const PlanOptions& options) {
  check_lengths(model, options);
  check_steps(options);
  check_budgets(machine, options);
  check_deterministic(model, machine, options);
}

}  // namespace stoker::planning
