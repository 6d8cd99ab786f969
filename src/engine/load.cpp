#include "engine/load.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <limits>
#include <ranges>
#include <utility>

#include <fmt/ranges.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "device/cpu/cpu.h"
#include "device/host_memory.h"
#include "engine/fingerprint.h"
#include "formats/assembly.h"
#include "host/resources.h"
#include "plan/footprint.h"
#include "plan/load_guard.h"
#include "plan/vision_plan.h"
#include "runner/parallel_executor.h"
#include "runner/tensor_split.h"

namespace stoker {
namespace {

std::vector<Assignment> assign_layers(const Plan& plan, Devices& devices) {
  const Placement& placement = plan.placement;
  std::vector<Assignment> assignments;
  if (placement.cpu_layers > 0) {
    assignments.push_back({make_cpu_device_for(plan.load_mode, devices.threads), placement.cpu_shard()});
  }
  for (size_t card = 0; card < devices.gpus.size(); ++card) {
    if (placement.gpu_layers[card] == 0) continue;
    assignments.push_back({std::move(devices.gpus[card]), placement.gpu_shard(card)});
  }
  devices.gpus.clear();
  return assignments;
}

std::string arithmetic_version(std::span<const Assignment> assignments) {
  std::string version = assignments.front().device->arithmetic_version();
  for (const auto& [device, shard, collective] : assignments.subspan(1)) {
    version += fmt::format("; from layer {}: {}", shard.layers.first, device->arithmetic_version());
  }
  return version;
}

// Ranks keep their parts of a page one after the other, so its layout depends on how each block is cut.
std::string layout_of_ranks(std::span<const ModelSpec> ranks) {
  std::string layout;
  for (const ModelSpec& rank : ranks) {
    layout += "; heads of a rank:";
    DeclaredShard(rank, whole_model(rank)).for_each_block([&](const Declarations& block) {
      if (block.kv) layout += fmt::format(" {}", block.kv->shape.kv_heads);
      if (block.recurrent) layout += fmt::format(" r{}", block.recurrent->shape.value_heads);
    });
  }
  return layout;
}

// An executor, and those within it that keep state.
struct Executors {
  std::unique_ptr<Executor> whole;
  std::vector<DeviceExecutor*> parts;

  PerKind<PagePools> pools() const {
    PerKind<PagePools> all;
    for (const DeviceExecutor* part : parts) {
      all[EntryKind::kPage].add(part->page_pools());
      all[EntryKind::kSnapshot].add(part->state_pools());
      all[EntryKind::kWindowPage].add(part->window_pools());
    }
    return all;
  }
};

Executors make_executors(const ResidentSpec& resident, std::vector<Assignment> assignments,
                         const StepLimits& limits, const RunnerOptions& options) {
  if (resident.ranks.empty()) {
    auto executor = std::make_unique<DeviceExecutor>(resident.spec, std::move(assignments), limits, options);
    DeviceExecutor* only = executor.get();
    return {std::move(executor), {only}};
  }
  std::vector<std::unique_ptr<Device>> devices(assignments.size());
  std::ranges::transform(assignments, devices.begin(), [](Assignment& one) { return std::move(one.device); });
  auto executor = std::make_unique<ParallelExecutor>(resident.ranks, std::move(devices), limits, options);
  std::vector<DeviceExecutor*> ranks(resident.ranks.size());
  std::ranges::transform(executor->ranks(), ranks.begin(), [](const auto& rank) { return rank.get(); });
  return {std::move(executor), std::move(ranks)};
}

std::vector<LayerPart> page_layout(const ModelSpec& spec, KvType type) {
  std::vector<LayerPart> layers;
  DeclaredShard(spec, whole_model(spec)).for_each_block([&](const Declarations& block) {
    if (!block.kv) return;
    layers.push_back(
        {block.kv->window > 0 ? EntryKind::kWindowPage : EntryKind::kPage, page_bytes(*block.kv, type)});
  });
  return layers;
}

uint64_t draft_head_page_bytes(const ModelSpec& spec, KvType type) {
  uint64_t bytes = 0;
  const DeclaredLayer head(spec.draft_head);
  for (const Declarations& block : head.declared) bytes += block.kv ? page_bytes(*block.kv, type) : 0;
  return bytes;
}

// Gives the spec lists of experts of its own, so that those in RAM may be pointed to copies, and returns
// those. The experts of a progressive start's late layers are left to its loader, and stay mapped.
std::vector<StoredExpert*> experts_in_ram(ModelSpec& spec, const Placement& placement, LayerRange late) {
  std::vector<StoredExpert*> experts;
  const auto take_first = [&](Layer& blocks, int count) {
    DeclaredLayer layer(std::move(blocks));
    if (RoutedExperts* routed = layer.experts()) {
      const auto own = std::make_shared<std::vector<StoredExpert>>(*routed->stored);
      routed->stored = own;
      for (StoredExpert& expert : *own | std::views::take(count)) experts.push_back(&expert);
    }
    blocks = std::move(layer.blocks);
  };
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    if (!late.contains(index) && placement.ram_experts[index] > 0)
      take_first(spec.layers[index], placement.ram_experts[index]);
  }
  if (placement.cpu_layers == std::ssize(spec.layers))
    take_first(spec.draft_head, std::numeric_limits<int>::max());
  return experts;
}

Buffer read_experts(std::span<StoredExpert* const> experts, LoadMode mode, const StartOptions& start) {
  std::vector<StoredTensor> in_file;
  for (const StoredExpert* expert : experts) {
    start.await(std::array<Weight, 3>{&expert->gate, &expert->up, &expert->down});
    in_file.insert(in_file.end(), {expert->gate, expert->up, expert->down});
  }
  Buffer copies = read_into_ram(experts, mode == LoadMode::kMlock);
  // A page fault also maps its neighbours, which may have been released already.
  for (const StoredTensor& tensor : in_file) tensor.release_pages();
  return copies;
}

// The plan knows only how large RAM is. Other programs may hold much of it, and pinning must not squeeze
// them.
bool has_room_to_pin(const Plan& plan) {
  const Ram ram = read_ram();
  const uint64_t needed = saturating_subtract(plan.held_file_bytes, ram.own_shared) + plan.cache_ram_bytes;
  const bool has_room = needed + ram.total / 10 <= ram.available;
  if (!has_room)
    log::info("Too little RAM is free to pin the weights in it, so prompts are read more slowly.");
  return has_room;
}

// Cached state must have the very bits that this server would compute, so none may come from another build.
std::string exact_arithmetic(const Plan& plan) {
  return fmt::format("; deterministic, built at {}, load mode {}, shares {}",
                     std::filesystem::last_write_time("/proc/self/exe").time_since_epoch().count(),
                     static_cast<int>(plan.load_mode), fmt::join(plan.placement.tensor_shares, " "));
}

// Of the experts and MLPs that prompts stream to a card.
std::vector<std::span<const std::byte>> streamed_bytes(const ModelSpec& spec, const Placement& placement,
                                                       std::span<StoredExpert* const> experts) {
  std::vector<std::span<const std::byte>> matrices;
  for (const StoredExpert* expert : experts) {
    for (const StoredTensor* matrix : {&expert->gate, &expert->up, &expert->down}) {
      if (!needs_assembly(*matrix)) matrices.push_back(matrix->bytes);
    }
  }
  if (placement.ram_mlp_count() == 0) return matrices;
  Shard all = whole_model(spec);
  all.ram_mlps = placement.ram_mlps;
  DeclaredShard(spec, all).for_each_block([&](const Declarations& block) {
    if (!stays_in_ram(block)) return;
    for (const auto& [weight, use] : block.matrices) {
      for (const WeightView& part : weight->parts) matrices.push_back(part.stored_rows().bytes);
    }
  });
  return matrices;
}

// Whether steps read weights from the files themselves, and not only from copies.
bool runs_from_files(const Plan& plan, LayerRange late) {
  return (plan.load_mode == LoadMode::kMmap && plan.placement.cpu_layers > 0) ||
         plan.placement.ram_mlp_count() > 0 ||
         (plan.placement.has_ram_experts() && (plan.maps_experts() || late.count > 0));
}

// The files are hashed after loading. Had they changed in between, this model's entries would be filed under
// the fingerprint of another.
void distrust_fingerprint_of_changed_files(DiskOptions& disk, std::shared_ptr<const FileWatch> watch) {
  disk.fingerprint = [hash = std::move(disk.fingerprint),
                      watch = std::move(watch)](const std::stop_token& stop) {
    std::optional<Digest> fingerprint = hash(stop);
    try {
      watch->throw_if_changed();
    } catch (const Error& error) {
      log::warning("The disk cache is off: {}", error.what());
      fingerprint.reset();
    }
    return fingerprint;
  };
}

// A short prompt, so that a device that cannot run the model fails at start-up. Graphs come later.
void warm_up(Executor& executor, Want want) {
  const std::array<TokenId, kPageTokens> tokens{};
  const std::array<PageId, 1> first_page{};
  const StepLimits& limits = executor.limits();
  const int rows = std::min({kPageTokens, limits.tokens, limits.sequence_length});
  executor.run_layers({{Chunk{.tokens = std::span(tokens).first(rows),
                              .pages = std::span(first_page).first(limits.pages > 0 ? 1 : 0),
                              .samples = 1,
                              .want = want,
                              .window_pages = std::span(first_page).first(limits.window > 0 ? 1 : 0)}}});
  const std::array samples{SampleRequest{.forced = -1}};
  executor.sample(std::span(samples).first(want == Want::kTokens ? 1 : 0));
  executor.collect();
}

// `card` is null for the CPU.
std::unique_ptr<ImageEncoder> load_image_encoder(const ModelSpec& spec, const Plan& plan, const Device* card,
                                                 int threads, bool has_disk, const StartOptions& start) {
  if (!plan.vision) return nullptr;
  Digest fingerprint{};
  if (const Checkpoint* own_file = spec.vision->own_file; own_file && has_disk) {
    start.await(weights_of(*spec.vision));
    fingerprint = hash_fingerprint(*own_file, /*ropes=*/{}, /*state_format=*/"", /*stop=*/{}).value();
  }
  const auto make_device = [&] {
    return card ? card->make_second_stream() : make_cpu_device_for(LoadMode::kRead, threads);
  };
  auto encoder = std::make_unique<ImageEncoder>(spec.vision, *plan.vision, fingerprint, make_device, start);
  start.end_phase("vision");
  return encoder;
}

}  // namespace

Plan plan_on(const Devices& devices, const ModelSpec& spec, const PlanOptions& options) {
  std::vector<const DeviceSizes*> sizes(devices.gpus.size());
  std::ranges::transform(devices.gpus, sizes.begin(), [](const auto& gpu) { return gpu.get(); });
  return plan_model(spec, devices.machine, sizes, devices.threads, options);
}

LoadedModel load_model(const ModelSpec& spec, Devices devices, const PlanOptions& options,
                       const DiskOpener& open_disk, const StartOptions& start) {
  Plan plan = plan_on(devices, spec, options);
  throw_if_refused(plan.report);
  if (plan.load_mode == LoadMode::kMlock) require_lockable(plan.ram_weight_bytes);
  const std::optional<size_t> card = plan.vision ? vision_card(*plan.vision, plan.placement) : std::nullopt;
  const Device* card_for_images = card ? devices.gpus[*card].get() : nullptr;
  std::vector<Assignment> assignments = assign_layers(plan, devices);
  for (const auto& [device, shard, collective] : assignments) {
    log::info("Layers {} to {} run on {}.", shard.layers.first, shard.layers.end() - 1,
              device->description());
  }
  log_report(plan.report);
  start.end_phase("plan");

  auto resident = std::make_unique<ResidentSpec>(spec);
  if (!plan.speculation.uses_head) resident->spec.draft_head.clear();
  const bool is_parallel = plan.placement.splits_tensors();
  if (is_parallel) resident->ranks = split_model(resident->spec, plan.placement.tensor_shares).ranks;
  std::string arithmetic = arithmetic_version(assignments) + layout_of_ranks(resident->ranks);
  if (plan.is_deterministic) arithmetic += exact_arithmetic(plan);
  std::optional<DiskOptions> disk = open_disk && !spec.is_encoder ? open_disk(arithmetic) : std::nullopt;
  if (disk && start.file_watch) distrust_fingerprint_of_changed_files(*disk, start.file_watch);
  if (disk && !is_parallel && plan.page_bytes > 0 && plan.window_page_bytes > 0)
    disk->layers = page_layout(spec, options.kv_type);
  if (disk && !is_parallel) disk->draft_head_bytes = draft_head_page_bytes(resident->spec, options.kv_type);
  auto disk_tier =
      disk ? std::make_unique<DiskTier>(std::move(*disk), options.cache_disk_bytes, plan.entry_bytes())
           : nullptr;

  const LayerRange late = start.late_layers.value_or(LayerRange{});
  const std::vector<StoredExpert*> experts = experts_in_ram(resident->spec, plan.placement, late);
  if (!experts.empty() && !plan.maps_experts())
    resident->copies = read_experts(experts, plan.load_mode, start);
  const Device& last_device = *assignments.back().device;
  const bool uses_gpu = last_device.is_asynchronous();
  Executors executors =
      make_executors(*resident, std::move(assignments), step_limits(spec, plan),
                     {options.kv_type, devices.threads, start, cpu_layout_for(plan.load_mode)});
  DeviceExecutor* executor = executors.parts.front();
  const bool all_fit = plan.report.ram.peak_bytes() <= plan.report.ram.capacity_bytes;
  if (!experts.empty() && plan.maps_experts() && all_fit) fault_in(experts);
  if (plan.pins_weights && has_room_to_pin(plan))
    resident->pinned = last_device.pin_weights(streamed_bytes(resident->spec, plan.placement, experts));
  auto image_encoder =
      load_image_encoder(spec, plan, card_for_images, devices.threads, disk_tier != nullptr, start);
  auto stages =
      late.count > 0 ? std::make_unique<StageLoader>(executor->first_stage(), plan.kv_pages, start) : nullptr;
  start.throw_if_files_changed();
  if (runs_from_files(plan, late) || spec.ngram_table) executor->fail_when_files_change(start.file_watch);
  if (uses_gpu) warm_up(*executors.whole, spec.pooler ? Want::kPooled : Want::kTokens);
  PerKind<PagePools> pools = executors.pools();
  std::unique_ptr<TierMover> mover;
  if (plan.cache_ram_bytes > 0) {
    mover = std::make_unique<TierMover>(
        pools, RamTierSize{plan.entry_bytes(), plan.cache_ram_entries, plan.cache_ram_is_buffer},
        std::move(disk_tier));
  }
  start.end_phase("warm-up");
  return {std::move(plan),   std::move(resident), std::move(executors.whole), std::move(mover),
          std::move(stages), std::move(pools),    std::move(arithmetic),      std::move(image_encoder)};
}

}  // namespace stoker
