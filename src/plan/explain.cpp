#include <algorithm>
#include <string>

#include <fmt/format.h>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "base/units.h"
#include "plan/load_guard.h"
#include "plan/planner.h"
#include "step/window.h"

namespace stoker::planning {
namespace {

using enum MemoryPart::Kind;

uint64_t kv_bytes_of(const Needs& needs, const Plan& plan) {
  return plan.kv_pages * needs.page_bytes + plan.window_pages * needs.window_page_bytes;
}

void add_model(const Needs& needs, Plan& plan, MemoryUse& memory) {
  memory.add({"Weights", needs.weight_bytes - needs.mapped_bytes});
  memory.add({"Mapped weights", needs.mapped_bytes, kMapped});
  memory.add({"KV cache", kv_bytes_of(needs, plan)});
  memory.add({"Recurrent states", needs.state_pool_bytes});
  memory.add({"Working buffers", needs.working_bytes});
  plan.weight_bytes += needs.weight_bytes;
  plan.working_bytes += needs.working_bytes;
}

void list_parts(Layout& layout) {
  Plan& plan = layout.plan;
  MemoryUse& ram = plan.report.ram;
  const Needs& in_ram = layout.needs.ram;
  ram.capacity_bytes = layout.ram_bytes();
  add_model(in_ram, plan, ram);
  plan.ram_weight_bytes = in_ram.weight_bytes;
  plan.report.decode = {.ram = {in_ram.decode_bytes}};
  for (size_t card = 0; card < layout.budgets.size(); ++card) {
    const Needs& needs = layout.needs.gpus[card];
    MemoryUse& gpu =
        plan.report.gpus.emplace_back(MemoryUse{layout.machine.gpus[card].name, layout.budgets[card]});
    add_model(needs, plan, gpu);
    gpu.add({"Runtime", needs.runtime_bytes, kEstimate});
    uint64_t& read = plan.report.decode->gpus.bytes_per_token;
    read = plan.placement.splits_tensors() ? std::max(read, needs.decode_bytes) : read + needs.decode_bytes;
    if (layout.machine.gpus[card].is_unified) {
      ram.add({"Unified GPU memory", gpu.peak_bytes(), kEstimate, gpu.least_bytes()});
    }
  }
  ram.add({plan.cache_ram_is_buffer ? "Disk cache buffer" : "Prefix cache", plan.cache_ram_bytes, kCeiling});
  ram.add({"Streamed weights", in_ram.streamed_bytes, kMapped});
  ram.add({"Program", in_ram.runtime_bytes, kEstimate});
  // The caches and the buffers are untouched while weights load.
  const uint64_t untouched =
      kv_bytes_of(in_ram, plan) + in_ram.state_pool_bytes + in_ram.working_bytes + plan.cache_ram_bytes;
  ram.add({"File while loading", saturating_subtract(layout.needs.loading_bytes, untouched), kMapped});
}

void explain_idle_flags(const Layout& layout, MemoryReport& report) {
  const PlanOptions& options = layout.options;
  if (layout.budgets.empty()) {
    if (!options.gpu_memory.empty()) report.note("--gpu-memory has no effect on the CPU.");
    if (options.n_gpu_layers > 0) report.note("--n-gpu-layers has no effect on the CPU.");
  }
  if (options.state_snapshots && layout.plan.states == 0) {
    report.note("--state-snapshots has no effect, since the model has no recurrent layers.");
  }
  if (options.places_experts() && !layout.has_experts()) {
    report.note("--cpu-moe and --n-cpu-moe have no effect, since the model has no experts.");
  }
}

void explain_budgets(const Layout& layout, MemoryReport& report) {
  for (size_t card = 0; card < layout.budgets.size(); ++card) {
    const std::string& name = layout.machine.gpus[card].name;
    const uint64_t free_bytes = layout.machine.gpus[card].free_bytes;
    const uint64_t budget = layout.budgets[card];
    if (layout.options.gpu_memory.empty()) {
      report.note(
          fmt::format("The budget of {} is its {} of free memory less a margin of {}. See --gpu-memory.",
                      name, format_size(free_bytes), format_size(free_bytes - budget)));
    } else if (budget > free_bytes) {
      report.refuse(fmt::format("--gpu-memory is {}, but {} has {} free. Lower it, or leave it out.",
                                format_size(budget), name, format_size(free_bytes)));
    }
  }
}

// Why the plan has moved weights to RAM, as the start of a sentence.
std::string shortage(const Layout& layout) {
  const int states = layout.plan.states;
  return fmt::format("Not all fits beside a KV cache of {} tokens{}, so ",
                     format_count(layout.pools().tokens_in(layout.pages)),
                     states > 0 ? fmt::format(" and {} recurrent states", format_count(states)) : "");
}

void explain_tensors(const Layout& layout, MemoryReport& report) {
  std::vector<std::string> shares;
  shares.reserve(layout.budgets.size());
  for (const double share : layout.plan.placement.tensor_shares)
    shares.push_back(fmt::format("{:.0f} % on {}", 100 * share, layout.machine.gpus[shares.size()].name));
  report.note(
      fmt::format("The cards work on each layer at once (tensor parallelism): about {}. See --split-mode.",
                  fmt::join(shares, ", ")));
}

void explain_mlps(const Layout& layout, MemoryReport& report) {
  const int count = layout.plan.placement.ram_mlp_count();
  if (count == 0) return;
  report.note(fmt::format(
      "{}the MLPs of {} of {} layers stay in RAM. The CPU computes those for replies. For prompts they are "
      "copied to the GPU "
      "once in every {} tokens. A smaller --max-model-len leaves fewer in RAM.",
      shortage(layout), count, layout.model.layers.size(), format_count(layout.plan.max_num_batched_tokens)));
}

void explain_layers(const Layout& layout, MemoryReport& report) {
  const Placement& placement = layout.plan.placement;
  if (placement.splits_tensors()) return explain_tensors(layout, report);
  if (layout.budgets.empty() || (layout.budgets.size() == 1 && placement.cpu_layers == 0)) return;
  std::vector<std::string> shares;
  if (placement.cpu_layers > 0) shares.push_back(fmt::format("{} on the CPU", placement.cpu_layers));
  for (size_t card = 0; card < layout.budgets.size(); ++card) {
    shares.push_back(fmt::format("{} on {}", placement.gpu_layers[card], layout.machine.gpus[card].name));
  }
  const bool were_moved = placement.cpu_layers > 0 && !layout.options.n_gpu_layers;
  report.note(fmt::format("{} {} layers are split: {}.{}", were_moved ? shortage(layout) + "the" : "The",
                          layout.model.layers.size(), fmt::join(shares, ", "),
                          were_moved ? " A smaller --max-model-len leaves fewer to the CPU." : ""));
  if (were_moved && layout.options.deterministic)
    report.note(
        "Without --deterministic, experts or MLPs could move in place of whole layers, which is faster.");
}

void explain_experts(const Layout& layout, MemoryReport& report) {
  const Plan& plan = layout.plan;
  int all = 0;
  int in_ram = 0;
  uint64_t bytes = 0;
  for (size_t layer = plan.placement.cpu_layers; layer < layout.model.layers.size(); ++layer) {
    all += layout.model.layers[layer].count;
    in_ram += plan.placement.ram_experts[layer];
    bytes += plan.placement.ram_experts[layer] * layout.model.layers[layer].stored_bytes_each;
  }
  if (in_ram == 0) return;
  report.note(fmt::format(
      "{}{} of {} experts ({}) stay in RAM{}.",
      layout.options.places_experts() ? "As asked, " : shortage(layout), format_count(in_ram),
      format_count(all), format_size(bytes),
      plan.placement.swaps_experts && in_ram < all ? "; busy ones trade places with idle ones" : ""));
  report.note(
      fmt::format("The CPU computes those for replies. For prompts they are copied to the GPU once in every "
                  "{} tokens. See "
                  "--max-num-batched-tokens.",
                  format_count(plan.max_num_batched_tokens)));
}

// Pinned pages cannot be dropped, so there must be RAM to spare, and nobody may have asked for a mere
// mapping.
void decide_pinning(Layout& layout, MemoryReport& report) {
  Plan& plan = layout.plan;
  const Placement& placement = plan.placement;
  if (plan.load_mode == LoadMode::kMmap || placement.cpu_layers > 0 || !placement.has_ram_weights()) return;
  uint64_t displaced = 0;
  for (size_t layer = 0; placement.swaps_experts && layer < layout.model.layers.size(); ++layer) {
    const auto [count, bytes_each] = layout.model.layers[layer];
    displaced += std::min(placement.ram_experts[layer], count - placement.ram_experts[layer]) * bytes_each;
  }
  if (report.ram.peak_bytes() + displaced > warning_level(report.ram.capacity_bytes)) return;
  const uint64_t pinned = layout.needs.ram.mapped_bytes + layout.needs.ram.streamed_bytes;
  plan.pins_weights = true;
  plan.held_file_bytes = pinned + displaced;
  if (pinned == 0) return;
  report.note(fmt::format(
      "If RAM is free at the start, {} of mapped weights are pinned in it, which speeds up prompts. "
      "--load-mode mmap lets the kernel drop them.",
      format_size(pinned)));
}

// Empty unless the user's numbers have made the states larger than the KV cache.
std::string way_to_fewer_states(const Layout& layout) {
  const Plan& plan = layout.plan;
  const bool are_given = layout.options.max_num_seqs || layout.options.state_snapshots;
  if (!are_given || plan.states * plan.state_bytes <= plan.kv_bytes) return "";
  return fmt::format("The {} recurrent states take {}. Lower --max-num-seqs or --state-snapshots.",
                     format_count(plan.states), format_size(plan.states * plan.state_bytes));
}

std::string misfit(const Layout& layout, const MemoryUse& gpu) {
  const PlanOptions& options = layout.options;
  const uint64_t room = layout.plan.report.max_kv_bytes.value_or(0);
  const std::string text =
      fmt::format("The model does not fit: it needs {} on {}, and the budget is {}. ",
                  format_size(gpu.peak_bytes()), gpu.name, format_size(gpu.capacity_bytes));
  if (const std::string way = way_to_fewer_states(layout); !way.empty()) return text + way;
  if (room > 0 && (options.kv_cache_memory_bytes || options.max_model_len)) {
    return text + fmt::format("The KV cache is {}, and at most {} ({} bytes) fit, for {} tokens. Lower {}.",
                              format_size(layout.plan.kv_bytes), format_size(room), room,
                              format_count(layout.tokens_in(room)),
                              options.kv_cache_memory_bytes ? "--kv-cache-memory-bytes" : "--max-model-len");
  }
  if (options.places_experts() && layout.has_experts()) {
    return text + "Leave out --n-cpu-moe and --cpu-moe, and the plan moves as much to RAM as it must.";
  }
  if (options.n_gpu_layers) return text + "Lower --n-gpu-layers, or leave it out, and the plan chooses.";
  return text + "Use a lower --max-num-batched-tokens or --max-num-seqs, or --device cpu.";
}

void explain_caches(const Layout& layout, MemoryReport& report) {
  const Plan& plan = layout.plan;
  report.kv_tokens = static_cast<int64_t>(layout.pools().tokens_in(layout.pages));
  report.max_model_len = plan.max_model_len;
  report.max_num_seqs = plan.max_num_seqs;
  report.max_num_batched_tokens = plan.max_num_batched_tokens;
  const int context = layout.model.context_length;
  if (!layout.options.max_model_len && plan.max_model_len < context) {
    report.note(fmt::format(
        "The model's context of {} tokens would need {} of KV cache, so the context is {} tokens. See "
        "--kv-cache-memory-bytes and --max-model-len.",
        format_count(context), format_size(layout.pools().bytes(layout.pools().least_pages(context))),
        format_count(plan.max_model_len)));
  }
  const std::string room = plan.kv_bytes > 0
                               ? fmt::format("The KV cache holds {} tokens.", format_count(report.kv_tokens))
                               : "The model needs no KV cache.";
  report.note(fmt::format("{} Up to {} requests run at once, with {} tokens each and {} in a step.", room,
                          format_count(plan.max_num_seqs), format_count(plan.max_model_len),
                          format_count(plan.max_num_batched_tokens)));
}

void explain_windows(const Plan& plan, MemoryReport& report) {
  if (plan.window_pages == 0) return;
  const int requests = std::max(plan.window_pages / pages_of_window(plan.window), 1);
  report.note(
      fmt::format("Layers with a sliding window keep only the last {} tokens of a request. They have {} "
                  "pages ({}) of the "
                  "KV cache, which hold the whole window of {} request{}.",
                  format_count(plan.window), format_count(plan.window_pages),
                  format_size(plan.window_pages * plan.window_page_bytes), format_count(requests),
                  requests == 1 ? "" : "s"));
}

void explain_prefix_cache(const Plan& plan, MemoryReport& report) {
  if (plan.cache_ram_bytes == 0 || plan.cache_ram_is_buffer) return;
  const auto [pages, states, window_pages] = plan.cache_ram_entries.values;
  report.note(fmt::format("The prefix cache keeps {} more tokens{} in RAM. See --cache-ram.",
                          format_count(uint64_t{kPageTokens} * std::max(pages, window_pages)),
                          states > 0 ? fmt::format(" and {} snapshots", format_count(states)) : ""));
}

void explain_states(const Layout& layout, MemoryReport& report) {
  const Plan& plan = layout.plan;
  report.states = plan.states;
  report.state_bytes = plan.state_bytes;
  if (plan.states == 0) return;
  report.note(fmt::format(
      "There are {} recurrent states of {} each. A running request holds one, and the others keep snapshots "
      "for the prefix cache. See --state-snapshots.",
      format_count(plan.states), format_size(plan.state_bytes)));
  if (plan.max_num_seqs == layout.usual_sequences) return;
  report.note(fmt::format(
      "{} requests run at once in place of {}, so that their states leave room for KV. See --max-num-seqs.",
      format_count(plan.max_num_seqs), format_count(layout.usual_sequences)));
}

std::string way_out_of_ram(const Layout& layout) {
  const Plan& plan = layout.plan;
  const MemoryUse& ram = plan.report.ram;
  const bool may_be_refused = ram.least_bytes() > refusal_level(ram.capacity_bytes);
  if (layout.options.cache_ram_bytes > 0 && !may_be_refused) return "Lower --cache-ram, or leave it out.";
  if (std::string way = way_to_fewer_states(layout); !way.empty()) return way;
  const uint64_t room = plan.report.max_kv_bytes.value_or(0);
  if (room > 0 && plan.kv_bytes > room) {
    return fmt::format(
        "A KV cache of {} tokens is safe: --kv-cache-memory-bytes {}, and no larger --max-model-len.",
        format_count(layout.tokens_in(room)), room);
  }
  if (layout.needs.ram.weight_bytes > 0 && plan.load_mode != LoadMode::kMmap && layout.options.load_mode) {
    return "Use --load-mode mmap, which can leave weights on disk, or a smaller quantisation.";
  }
  return "Lower --max-model-len or --max-num-batched-tokens, or use a smaller quantisation.";
}

void judge_ram(const Layout& layout, MemoryReport& report) {
  const uint64_t mapped = layout.needs.ram.mapped_bytes;
  const uint64_t room = saturating_subtract(report.ram.capacity_bytes, report.ram.committed_bytes());
  if (mapped > room) {
    const std::string text = fmt::format(
        "RAM has room for {} of the {} of mapped weights. The rest is read from disk again and again, which "
        "is "
        "slow.",
        format_size(room), format_size(mapped));
    report.notes.push_back({layout.options.load_mode ? Verdict::kOk : Verdict::kWarn, text});
  }
  guard_ram({.enforced = layout.options.load_guard, .way_out = way_out_of_ram(layout)}, report);
}

}  // namespace

void explain(Layout& layout) {
  MemoryReport& report = layout.plan.report;
  list_parts(layout);
  explain_idle_flags(layout, report);
  explain_budgets(layout, report);
  const auto overfull = std::ranges::find_if(
      report.gpus, [](const MemoryUse& gpu) { return gpu.peak_bytes() > gpu.capacity_bytes; });
  if (overfull != report.gpus.end()) {
    report.refuse(misfit(layout, *overfull));
  } else {
    explain_layers(layout, report);
    explain_experts(layout, report);
    explain_mlps(layout, report);
    decide_pinning(layout, report);
  }
  explain_caches(layout, report);
  explain_windows(layout.plan, report);
  explain_prefix_cache(layout.plan, report);
  explain_states(layout, report);
  judge_ram(layout, report);
}

}  // namespace stoker::planning
