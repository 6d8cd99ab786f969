#include "execute/load.h"

#include <algorithm>
#include <array>
#include <utility>

#include "device/cuda/cuda.h"
#include "execute/device_executor.h"
#include "execute/start/staged_plan.h"
#include "host/gpus.h"
#include "host/resources.h"
#include "plan/load_guard.h"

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

// The program's code and threads, and for each token the checkpoint's metadata and the tokenizer's tables.
constexpr uint64_t kProgramBytes = 24 * kMiB;
constexpr uint64_t kBytesPerVocabularyEntry = 256;

uint64_t host_bytes(const ModelSpec& spec, const StepLimits& limits, bool is_gpu) {
  const uint64_t staging = Sampler::staging_bytes(limits) + 2 * StepUploader::device_bytes(limits);
  return kProgramBytes + kBytesPerVocabularyEntry * spec.vocab_size + staging + (is_gpu ? kCudaHostBytes : 0);
}

// A matrix stays mapped until it has been copied, and the vocabulary's are the largest. In RAM only the one
// that loads last adds to the peak.
uint64_t loading_bytes(const ModelSpec& spec, bool is_gpu) {
  if (is_gpu) return std::max(spec.embedding->bytes.size(), spec.output->bytes.size());
  return spec.output == spec.embedding ? 0 : spec.output->bytes.size();
}

Machine machine_of(const Device& device) {
  Machine machine{.ram_bytes = read_ram().total};
  if (!device.is_asynchronous()) return machine;
  machine.gpu = {.free_bytes = device.free_bytes() + kCudaStartBytes};
  if (const std::vector<Gpu> cards = GpuMonitor().read_cards(); !cards.empty()) {
    machine.gpu->name = cards.front().name;
    machine.gpu->is_unified = cards.front().is_unified;
  }
  return machine;
}

// A short prompt, so that a device that cannot run the model fails at start-up. Recordings come later.
void warm_up(Executor& executor) {
  const std::array<TokenId, kPageTokens> tokens{};
  const std::array<PageId, 1> pages{};
  const int rows = std::min({kPageTokens, executor.limits().tokens, executor.limits().sequence_length});
  executor.run_layers({{Chunk{.tokens = std::span(tokens).first(rows), .pages = pages, .draws = 1}}});
  executor.sample(std::array{Draw{.forced = -1}});
  executor.collect();
}

}  // namespace

Plan plan_model(const ModelSpec& spec, const DeviceSizes& sizes, const Machine& machine,
                const PlanOptions& options) {
  const bool is_gpu = machine.gpu.has_value();
  if (options.progressive) {
    return plan_stages(spec, options, is_gpu,
                       [&](const PlanOptions& exact) { return plan_model(spec, sizes, machine, exact); });
  }
  const bool has_tiers = options.cache_ram_bytes != 0 || options.cache_disk_bytes > 0;
  const size_t copy_bytes = is_gpu && has_tiers ? 2 * CopyQueue::kGpuBufferBytes : 0;
  const Footprint footprint{
      .context_length = spec.context_length,
      .weight_bytes = weight_bytes(spec, sizes, whole_model(spec)),
      .page_bytes = Transformer::page_bytes(spec, options.kv_type),
      .working_bytes =
          [&](const Plan& plan) {
            return DeviceExecutor::working_bytes(spec, sizes, whole_model(spec), step_limits(spec, plan)) +
                   copy_bytes + options.extra_working_bytes;
          },
      .host_bytes = [&](const Plan& plan) { return host_bytes(spec, step_limits(spec, plan), is_gpu); },
      .loading_bytes = loading_bytes(spec, is_gpu),
      .gpu_runtime_bytes = is_gpu ? kCudaStartBytes + kCudaLateBytes : 0};
  Plan plan = make_plan(footprint, machine, options);
  const uint64_t unread = spec.output == spec.embedding ? 0 : sizes.matrix_bytes({&spec.embedding, 1});
  plan.report.decode = {.bytes_per_token = plan.weight_bytes - unread};
  return plan;
}

LoadedModel load_model(const ModelSpec& spec, std::unique_ptr<Device> device, const PlanOptions& options,
                       std::optional<DiskOptions> disk, const StartOptions& start) {
  Plan plan = plan_model(spec, *device, machine_of(*device), options);
  throw_if_refused(plan.report);
  log_report(plan.report);
  start.end_phase("plan");
  auto disk_tier =
      disk ? std::make_unique<DiskTier>(std::move(*disk), options.cache_disk_bytes, plan.page_bytes)
           : nullptr;
  const bool is_gpu = device->is_asynchronous();
  std::vector<Assignment> assignments;
  assignments.push_back({std::move(device), whole_model(spec)});
  auto executor =
      std::make_unique<DeviceExecutor>(spec, std::move(assignments), step_limits(spec, plan),
                                       TransformerOptions{.kv_type = options.kv_type, .start = start});
  if (is_gpu) warm_up(*executor);
  std::unique_ptr<TierMover> mover;
  if (plan.cache_ram_bytes > 0) {
    mover = std::make_unique<TierMover>(executor->page_pools(), plan, std::move(disk_tier));
  }
  std::unique_ptr<StageLoader> stages;
  if (start.late_layers && start.late_layers->count > 0) {
    stages = std::make_unique<StageLoader>(spec, executor->first_station(), start);
  }
  start.end_phase("warm-up");
  return {std::move(plan), std::move(executor), std::move(mover), std::move(stages)};
}

}  // namespace stoker
