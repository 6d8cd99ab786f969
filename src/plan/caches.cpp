#include <algorithm>
#include <limits>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"
#include "plan/load_guard.h"
#include "plan/planner.h"
#include "step/tier_sizes.h"

namespace stoker::planning {
namespace {

// A shorter context is of no use, unless the user asks for it.
constexpr int kLeastDefaultContext = 256;

// Pages reach the disk through RAM. This much keeps the disk busy.
constexpr uint64_t kDiskBufferBytes = 128 * kMiB;
constexpr uint64_t kLeastDiskBufferPages = 8;
constexpr int kDiskBufferStates = 2;

uint64_t pages_within_budgets(const Layout& layout) {
  uint64_t pages = std::numeric_limits<PageId>::max();
  for (size_t card = 0; card < layout.budgets.size(); ++card) {
    const Needs& needs = layout.needs.gpus[card];
    const uint64_t room = saturating_subtract(layout.budgets[card], needs.bytes_beside_kv());
    pages = std::min(pages, layout.pools().pages_within(room, needs));
  }
  return pages;
}

// RAM also holds all that lies on cards with unified memory.
uint64_t pages_within_ram(const Layout& layout, uint64_t limit) {
  uint64_t taken = layout.needs.ram.bytes_beside_kv() + layout.plan.cache_ram_bytes;
  Needs layers = layout.needs.ram;
  for (size_t card = 0; card < layout.budgets.size(); ++card) {
    if (!layout.machine.gpus[card].is_unified) continue;
    taken += layout.needs.gpus[card].bytes_beside_kv();
    layers.page_bytes += layout.needs.gpus[card].page_bytes;
    layers.window_page_bytes += layout.needs.gpus[card].window_page_bytes;
  }
  return layout.pools().pages_within(saturating_subtract(limit, taken), layers);
}

uint64_t default_pages(const Layout& layout, uint64_t safe_pages) {
  const Needs& ram = layout.needs.ram;
  const uint64_t wanted =
      layout.reserved_pages.value_or(layout.pools().pages_within(layout.ram_bytes() / 4, ram));
  // To reach a useful context, the pool may push mapped weights out of RAM, or else draw a warning.
  const uint64_t limit = layout.plan.load_mode == LoadMode::kMmap
                             ? warning_level(layout.ram_bytes()) + ram.mapped_bytes
                             : refusal_level(layout.ram_bytes());
  const uint64_t useful = std::min(
      {layout.pages_for(kUsefulContext), pages_within_budgets(layout), pages_within_ram(layout, limit)});
  const uint64_t least = layout.pools().least_pages(
      std::min(layout.options.max_model_len.value_or(kLeastDefaultContext), layout.plan.max_model_len));
  return std::max({std::min(wanted, safe_pages), useful, least});
}

void size_pool(Layout& layout) {
  Plan& plan = layout.plan;
  const uint64_t safe_pages =
      std::min(pages_within_budgets(layout), pages_within_ram(layout, warning_level(layout.ram_bytes())));
  const std::optional<uint64_t>& given = layout.options.kv_cache_memory_bytes;
  const KvPools pools = layout.pools();
  layout.pages = given ? pools.pages_within(*given) : default_pages(layout, safe_pages);
  plan.kv_pages = static_cast<int>(pools.full_pages(layout.pages));
  plan.window_pages = static_cast<int>(pools.window_pages(layout.pages));
  plan.kv_bytes = pools.bytes(layout.pages);
  plan.report.max_kv_bytes = pools.bytes(safe_pages);
  plan.max_model_len =
      static_cast<int>(std::min<uint64_t>(plan.max_model_len, pools.longest_sequence(layout.pages)));
}

// One entry of each kind, as a prefix can be reused only with all of them.
uint64_t least_prefix_cache(const Plan& plan) { return total_bytes({{1, 1, 1}}, plan.entry_bytes()); }

void set_prefix_cache(Plan& plan, const PerKind<int>& entries) {
  plan.cache_ram_entries = entries;
  plan.cache_ram_bytes = total_bytes(entries, plan.entry_bytes());
}

void add_disk_buffer(Plan& plan) {
  PerKind<uint64_t> page_bytes = plan.entry_bytes();
  page_bytes[EntryKind::kSnapshot] = 0;
  const uint64_t least = kLeastDiskBufferPages * (plan.page_bytes + plan.window_page_bytes);
  PerKind<int> entries = divide_tier(std::max(kDiskBufferBytes, least), page_bytes);
  entries[EntryKind::kSnapshot] = plan.state_bytes > 0 ? kDiskBufferStates : 0;
  set_prefix_cache(plan, entries);
  plan.cache_ram_is_buffer = true;
}

void take_given_prefix_cache(Layout& layout) {
  Plan& plan = layout.plan;
  const uint64_t given = layout.options.cache_ram_bytes.value_or(0);
  if (given >= least_prefix_cache(plan))
    return set_prefix_cache(plan, divide_tier(given, plan.entry_bytes()));
  if (given > 0 && plan.state_bytes > 0) {
    fail("--cache-ram is {} bytes, but one page and one snapshot of this model take {}. Give more, or 0.",
         format_count(given), format_count(least_prefix_cache(plan)));
  }
  if (layout.options.cache_disk_bytes > 0) add_disk_buffer(plan);
}

// A RAM tier helps only if the pool lies in a GPU's own memory. Its default is modest, as pinned memory is
// lost to all other programs.
void add_default_prefix_cache(Layout& layout) {
  Plan& plan = layout.plan;
  const Needs& ram = layout.needs.ram;
  if (layout.options.cache_ram_bytes || ram.page_bytes + ram.window_page_bytes > 0) return;
  if (std::ranges::any_of(layout.machine.gpus, &Machine::Card::is_unified)) return;
  const uint64_t room =
      saturating_subtract(warning_level(layout.ram_bytes()), ram.bytes_beside_kv() + ram.streamed_bytes);
  const uint64_t pools = plan.kv_bytes + plan.states * plan.state_bytes;
  const uint64_t bytes = std::min({layout.ram_bytes() / 4, room, 4 * pools});
  if (bytes < plan.cache_ram_bytes + least_prefix_cache(plan)) return;
  plan.cache_ram_is_buffer = false;
  set_prefix_cache(plan, divide_tier(bytes, plan.entry_bytes()));
}

}  // namespace

void size_caches(Layout& layout) {
  layout.plan.page_bytes = layout.model.page_bytes;
  layout.plan.window_page_bytes = layout.model.window_page_bytes;
  take_given_prefix_cache(layout);
  size_pool(layout);
  add_default_prefix_cache(layout);
}

}  // namespace stoker::planning
