#include "plan/plan.h"

#include <algorithm>
#include <limits>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/ids.h"
#include "base/units.h"
#include "plan/load_guard.h"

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

// What the CPU's pool holds even where that draws a warning.
constexpr int kLeastContextInRam = 4096;

// Pages reach the disk through RAM. This much keeps the disk busy.
constexpr uint64_t kDiskBufferBytes = 128 * kMiB;
constexpr uint64_t kLeastDiskBufferPages = 8;

// Of a card's free memory, for other programs and for what no plan sees.
uint64_t gpu_margin(uint64_t free_bytes) { return std::min(free_bytes / 10, kGiB); }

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
        "step. Raise the one or lower the other.",
        plan.max_num_batched_tokens, plan.max_num_seqs);
  }
}

void check_lengths(const Footprint& model, const PlanOptions& options) {
  if (options.max_model_len > model.context_length) {
    fail("--max-model-len is {}, but the model's context is {} tokens. Lower it, or leave it out.",
         format_count(*options.max_model_len), format_count(model.context_length));
  }
  check_range("--max-model-len", options.max_model_len, 2, model.context_length);
  if (!options.kv_cache_memory_bytes) return;
  const uint64_t pool_bytes = *options.kv_cache_memory_bytes;
  if (pool_bytes < model.page_bytes) {
    fail(
        "--kv-cache-memory-bytes is {} bytes, but one page of {} tokens takes {}. Give a size such as "
        "512MiB.",
        format_count(pool_bytes), kPageTokens, format_size(model.page_bytes));
  }
  const uint64_t needed_pages = divide_up(options.max_model_len.value_or(1), kPageTokens);
  if (pool_bytes / model.page_bytes < needed_pages) {
    fail(
        "--max-model-len {} needs {} of KV cache, but --kv-cache-memory-bytes is {}, for {} tokens. Lower "
        "the "
        "one or raise the other.",
        *options.max_model_len, format_size(needed_pages * model.page_bytes), format_size(pool_bytes),
        format_count(pool_bytes / model.page_bytes * kPageTokens));
  }
}

class Planner {
 public:
  Planner(const Footprint& model, const Machine& machine, const PlanOptions& options)
      : model_(model), machine_(machine), options_(options) {}

  Plan plan() && {
    plan_.max_model_len = options_.max_model_len.value_or(model_.context_length);
    plan_.weight_bytes = model_.weight_bytes;
    choose_step_sizes(plan_, machine_.gpu ? kGpuSteps : kCpuSteps, options_);
    plan_.working_bytes = model_.working_bytes(plan_);
    host_bytes_ = model_.host_bytes(plan_);
    report_.ram.capacity_bytes = options_.ram.value_or(machine_.ram_bytes);
    plan_.page_bytes = model_.page_bytes;
    take_given_cache_ram();
    if (machine_.gpu) {
      place_on_gpu(*machine_.gpu);
    } else {
      place_in_ram();
    }
    fit_context();
    finish_prefix_cache();
    finish_report();
    return std::move(plan_);
  }

 private:
  using enum MemoryPart::Kind;

  uint64_t pool_bytes_for(int tokens) const {
    return divide_up(std::min(tokens, plan_.max_model_len), kPageTokens) * model_.page_bytes;
  }

  uint64_t whole_pages(uint64_t bytes) const { return bytes / model_.page_bytes * model_.page_bytes; }

  // For the pool, if the model and its buffers lie in RAM too.
  uint64_t room_in_ram(uint64_t level) const {
    const uint64_t taken = plan_.weight_bytes + plan_.working_bytes + model_.gpu_runtime_bytes + host_bytes_ +
                           plan_.cache_ram_bytes;
    return whole_pages(saturating_subtract(level, taken));
  }

  void size_pool(uint64_t default_bytes) {
    const uint64_t least = pool_bytes_for(options_.max_model_len.value_or(kLeastDefaultContext));
    const uint64_t bytes = options_.kv_cache_memory_bytes.value_or(std::max(default_bytes, least));
    plan_.kv_pages =
        static_cast<int>(std::min<uint64_t>(bytes / model_.page_bytes, std::numeric_limits<PageId>::max()));
    plan_.kv_bytes = plan_.kv_pages * model_.page_bytes;
  }

  void add_model(MemoryUse& memory) const {
    memory.add({"Weights", plan_.weight_bytes});
    memory.add({"KV cache", plan_.kv_bytes});
    memory.add({"Working buffers", plan_.working_bytes});
  }

  void place_in_ram() {
    const uint64_t ram = report_.ram.capacity_bytes;
    report_.max_kv_bytes = room_in_ram(warning_level(ram));
    const uint64_t least = std::min(pool_bytes_for(kLeastContextInRam), room_in_ram(refusal_level(ram)));
    size_pool(std::max(std::min(*report_.max_kv_bytes, ram / 4), least));
    add_model(report_.ram);
    if (options_.gpu_memory) report_.note("--gpu-memory has no effect on the CPU.");
  }

  void place_on_gpu(const Machine::Card& card) {
    const uint64_t margin = gpu_margin(card.free_bytes);
    const uint64_t budget = options_.gpu_memory.value_or(card.free_bytes - margin);
    if (!options_.gpu_memory) {
      report_.note(
          fmt::format("The GPU's budget is its {} of free memory less a margin of {}. See --gpu-memory.",
                      format_size(card.free_bytes), format_size(margin)));
    } else if (budget > card.free_bytes) {
      report_.refuse(fmt::format("--gpu-memory is {}, but the GPU has {} free. Lower it, or leave it out.",
                                 format_size(budget), format_size(card.free_bytes)));
    }

    const uint64_t taken = plan_.weight_bytes + plan_.working_bytes + model_.gpu_runtime_bytes;
    uint64_t room = whole_pages(saturating_subtract(budget, taken));
    if (card.is_unified) room = std::min(room, room_in_ram(warning_level(report_.ram.capacity_bytes)));
    report_.max_kv_bytes = room;
    size_pool(room);

    MemoryUse& gpu = report_.gpus.emplace_back(MemoryUse{card.name, budget});
    add_model(gpu);
    gpu.add({"Runtime", model_.gpu_runtime_bytes, kEstimate});
    if (card.is_unified)
      report_.ram.add({"Unified GPU memory", gpu.peak_bytes(), kEstimate, gpu.least_bytes()});
    if (!report_.fits_gpus()) report_.refuse(explain_misfit(gpu, room));
  }

  std::string explain_misfit(const MemoryUse& gpu, uint64_t room) const {
    if (room > 0 && options_.kv_cache_memory_bytes) {
      return fmt::format(
          "--kv-cache-memory-bytes is {}, but at most {} ({} bytes) fit. Lower it, or leave it out.",
          format_size(*options_.kv_cache_memory_bytes), format_size(room), room);
    }
    if (room > 0 && options_.max_model_len) {
      return fmt::format(
          "--max-model-len {} needs {} of KV cache, but at most {} fit, for {} tokens. Lower it, or leave it "
          "out.",
          plan_.max_model_len, format_size(plan_.kv_bytes), format_size(room),
          format_count(room / model_.page_bytes * kPageTokens));
    }
    return fmt::format(
        "The model does not fit: it needs {} of GPU memory, and the budget is {}. Use a smaller "
        "quantisation, "
        "a lower --max-num-batched-tokens, or --device cpu.",
        format_size(gpu.peak_bytes()), format_size(gpu.capacity_bytes));
  }

  void fit_context() {
    report_.kv_tokens = int64_t{plan_.kv_pages} * kPageTokens;
    if (plan_.max_model_len <= report_.kv_tokens) return;
    report_.note(fmt::format(
        "The model's context of {} tokens would need {} of KV cache, so the context is {} tokens. See "
        "--kv-cache-memory-bytes and --max-model-len.",
        format_count(plan_.max_model_len), format_size(pool_bytes_for(plan_.max_model_len)),
        format_count(report_.kv_tokens)));
    plan_.max_model_len = static_cast<int>(report_.kv_tokens);
  }

  void take_given_cache_ram() {
    const uint64_t given = options_.cache_ram_bytes.value_or(0);
    if (given > 0 && given < model_.page_bytes) {
      fail("--cache-ram is {} bytes, but one page of {} tokens takes {}. Give a size such as 8GiB, or 0.",
           format_count(given), kPageTokens, format_size(model_.page_bytes));
    }
    plan_.cache_ram_is_buffer = given == 0 && options_.cache_disk_bytes > 0;
    const uint64_t buffer = std::max(kDiskBufferBytes, kLeastDiskBufferPages * model_.page_bytes);
    const uint64_t most = model_.page_bytes * std::numeric_limits<PageId>::max();
    plan_.cache_ram_bytes = whole_pages(plan_.cache_ram_is_buffer ? buffer : std::min(given, most));
  }

  // Pinned memory is lost to all other programs, so the default is modest.
  void finish_prefix_cache() {
    if (!options_.cache_ram_bytes && machine_.gpu && !machine_.gpu->is_unified) {
      const uint64_t ram = report_.ram.capacity_bytes;
      const uint64_t room = saturating_subtract(warning_level(ram), host_bytes_);
      const uint64_t bytes = whole_pages(std::min({ram / 4, room, 4 * plan_.kv_bytes}));
      if (bytes > plan_.cache_ram_bytes) plan_.cache_ram_is_buffer = false;
      plan_.cache_ram_bytes = std::max(plan_.cache_ram_bytes, bytes);
    }
    report_.ram.add(
        {plan_.cache_ram_is_buffer ? "Disk cache buffer" : "Prefix cache", plan_.cache_ram_bytes, kCeiling});
    if (plan_.cache_ram_bytes == 0 || plan_.cache_ram_is_buffer) return;
    report_.note(fmt::format("The prefix cache keeps {} more tokens in RAM. See --cache-ram.",
                             format_count(plan_.cache_ram_bytes / model_.page_bytes * kPageTokens)));
  }

  void finish_report() {
    report_.max_model_len = plan_.max_model_len;
    report_.max_num_seqs = plan_.max_num_seqs;
    report_.max_num_batched_tokens = plan_.max_num_batched_tokens;
    report_.note(fmt::format(
        "The KV cache holds {} tokens. Up to {} requests run at once, with {} tokens each and {} in a step.",
        format_count(report_.kv_tokens), format_count(plan_.max_num_seqs), format_count(plan_.max_model_len),
        format_count(plan_.max_num_batched_tokens)));

    report_.ram.add({"Program", host_bytes_, kEstimate});
    // The pool and the buffers are untouched while weights load.
    const uint64_t untouched = machine_.gpu ? 0 : plan_.kv_bytes + plan_.working_bytes;
    report_.ram.add({"Mapped file", saturating_subtract(model_.loading_bytes, untouched), kMapped});
    guard_ram({.enforced = options_.load_guard, .way_out = way_out()}, report_);
  }

  std::string way_out() const {
    const bool may_be_refused = report_.ram.least_bytes() > refusal_level(report_.ram.capacity_bytes);
    if (options_.cache_ram_bytes > 0 && !may_be_refused) return "Lower --cache-ram, or leave it out.";
    const uint64_t room = report_.max_kv_bytes.value_or(0);
    if (room == 0 || plan_.kv_bytes <= room) {
      return "Use a smaller quantisation, or an engine that can leave weights on disk: llama-server with "
             "--load-mode mmap.";
    }
    return fmt::format(
        "A KV cache of {} tokens is safe: --kv-cache-memory-bytes {}, and no larger --max-model-len.",
        format_count(room / model_.page_bytes * kPageTokens), room);
  }

  const Footprint& model_;
  const Machine& machine_;
  const PlanOptions& options_;
  Plan plan_;
  MemoryReport& report_ = plan_.report;
  uint64_t host_bytes_ = 0;
};

}  // namespace

Plan make_plan(const Footprint& model, const Machine& machine, const PlanOptions& options) {
  check_lengths(model, options);
  return Planner(model, machine, options).plan();
}

}  // namespace stoker
