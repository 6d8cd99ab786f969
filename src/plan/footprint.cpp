#include "plan/footprint.h"

#include <algorithm>
#include <map>

#include "base/arithmetic.h"
#include "device/cuda/cuda.h"
#include "host/resources.h"
#include "plan/devices.h"
#include "plan/speculation_plan.h"
#include "plan/split_plan.h"
#include "plan/staged_plan.h"
#include "plan/vision_plan.h"
#include "runner/device_executor.h"
#include "runner/tensor_split.h"

namespace stoker {
namespace {

// Scoring a prompt samples at every token, and would crawl with only one row for each slot.
constexpr int kLeastSamples = 32;

// Each needs a row of staging memory as wide as the vocabulary, and pinning memory is slow.
constexpr int kHistoriesPerStep = 16;

// With more sequences than this, a device is busy enough without guesses.
constexpr int kMostDraftingSequences = 32;

// The program's code and threads, and for each token the checkpoint's metadata and the tokenizer's tables.
constexpr uint64_t kProgramBytes = 24 * kMiB;
constexpr uint64_t kBytesPerVocabularyEntry = 256;

// Counts matrices as the file has them, and experts not at all.
class SizesInFile final : public DeviceSizes {
 public:
  DType activation_type() const override { return DType::kF32; }
  size_t expert_bytes(const ExpertShape& /*shape*/) const override { return 0; }
  size_t workspace_bytes(const WorkLimits& /*limits*/) const override { return 0; }

  size_t matrix_bytes(MatrixParts parts) const override {
    size_t bytes = 0;
    for (const WeightView& part : parts) bytes += part.bytes();
    return bytes;
  }
};

// As the file has it; 0 if the shard lacks that matrix.
uint64_t stored_bytes_of(const DeclaredShard& shard, Declarations::MatrixUse use) {
  const MatrixWeight* matrix = shard.find_matrix(use);
  return matrix ? SizesInFile().matrix_bytes(matrix->parts) : 0;
}

int cards_in_use(const Placement& placement) {
  return static_cast<int>(std::ranges::count_if(placement.gpu_layers, [](int layers) { return layers > 0; }));
}

bool is_on_one_device(const Placement& placement) {
  const int cards = cards_in_use(placement);
  return cards == 0 || (cards == 1 && !placement.has_ram_weights());
}

// As in Shard, for the slowest link. Beyond these bounds other costs decide.
double cpu_to_bus(const Machine& machine, int threads) {
  constexpr double kCoresPerLinkByte = 16 / 64e9;
  double most = 0;
  for (const Machine::Card& card : machine.gpus) {
    if (card.link_bytes_per_second)
      most = std::max(most, (threads > 0 ? threads : usable_threads()) / *card.link_bytes_per_second);
  }
  return most == 0 ? 1 : std::clamp(most / kCoresPerLinkByte, 0.5, 4.0);
}

class ModelSizer {
 public:
  ModelSizer(const ModelSpec& spec, std::span<const double> tensor_shares, const Machine& machine,
             std::span<const DeviceSizes* const> gpus, int threads, const PlanOptions& options,
             const Speculation& speculation)
      : spec_(spec),
        ranks_(tensor_shares.empty() ? std::vector<ModelSpec>() : split_model(spec, tensor_shares).ranks),
        whole_(spec, whole_model(spec)),
        gpus_(gpus),
        threads_(threads),
        options_(options),
        speculation_(speculation),
        widest_window_(whole_.state_sizes(options.kv_type).window) {
    footprint_.context_length = spec.context_length;
    footprint_.cpu_to_bus = cpu_to_bus(machine, threads);
    footprint_.tensor_shares.assign(tensor_shares.begin(), tensor_shares.end());
    if (ranks_.empty()) add_state(state_sizes(whole_));
    for (const ModelSpec& rank : ranks_) add_state(state_sizes(DeclaredShard(rank, whole_model(rank))));
    for (int layer = 0; layer < std::ssize(spec.layers); ++layer) {
      add_layer(whole_.layer(layer).experts());
      footprint_.mlp_bytes.push_back(movable_mlp_bytes(whole_.layer(layer)));
    }
    footprint_.needs = [this](const Plan& plan) { return needs(plan); };
  }
  ModelSizer(const ModelSizer&) = delete;

  const Footprint& footprint() const { return footprint_; }

 private:
  // Window layers share the pool of the others if no page can ever leave their window.
  StateSizes state_sizes(const DeclaredShard& shard) const {
    const StateSizes sizes = shard.state_sizes(options_.kv_type);
    if (!options_.keeps_all_pages && widest_window_ < spec_.context_length) return sizes;
    return {.page_bytes = sizes.page_bytes + sizes.window_page_bytes, .state_bytes = sizes.state_bytes};
  }

  // Ranks may keep the same KV heads, so together they can need more than the whole model.
  void add_state(const StateSizes& state) {
    footprint_.page_bytes += state.page_bytes;
    footprint_.window_page_bytes += state.window_page_bytes;
    footprint_.window = state.window;
    footprint_.state_bytes += state.state_bytes;
  }

  void add_layer(const RoutedExperts* experts) {
    LayerExperts& sizes = footprint_.layers.emplace_back();
    if (!experts) return;
    const StoredExpert& expert = experts->stored->front();
    sizes = {experts->count(), expert.bytes()};
    // The mixer, and any shared expert, add about half as much again.
    footprint_.weights_per_token += 3 * expert.gate.rows() * expert.gate.columns() * experts->used * 3 / 2;
  }

  ModelNeeds needs(Plan plan) {
    plan.speculation = speculation_;
    const StepLimits limits = step_limits(spec_, plan);
    ModelNeeds needs{.gpus = std::vector<Needs>(gpus_.size())};
    if (plan.placement.cpu_layers > 0) needs.ram = cpu_needs(plan, limits);
    for (size_t card = 0; card < gpus_.size(); ++card) {
      if (plan.placement.gpu_layers[card] == 0) continue;
      const DeclaredShard shard(ranks_.empty() ? spec_ : ranks_[card], plan.placement.gpu_shard(card));
      needs.gpus[card] = gpu_needs(*gpus_[card], shard, limits);
      if (shard.has_ram_mlps()) add_ram_mlps(plan.load_mode, *gpus_[card], shard, needs.ram);
    }
    add_ram_experts(plan, needs.ram);
    needs.ram.runtime_bytes = program_bytes(plan.placement, limits);
    if (spec_.ngram_table && !gpus_.empty())
      needs.ram.runtime_bytes += NgramGatherer::staging_bytes(*spec_.ngram_table, *gpus_.front(), limits);
    needs.loading_bytes = loading_bytes(plan, needs.ram);
    if (spec_.vision && options_.vision.most_images > 0)
      add_vision_needs(*spec_.vision, options_.vision, plan.placement, gpus_, cpu_sizes(LoadMode::kRead),
                       needs);
    return needs;
  }

  Needs shard_needs(const DeviceSizes& device, const DeclaredShard& shard, const StepLimits& limits) const {
    const StateSizes state = state_sizes(shard);
    // A token reads one row of the embedding, unless that is the output matrix too.
    const uint64_t unread = (shard.is_tied() || shard.embeds_from_ram()
                                 ? 0
                                 : stored_bytes_of(shard, Declarations::MatrixUse::kEmbedding)) +
                            stored_bytes_of(shard, Declarations::MatrixUse::kLookup);
    const uint64_t draft_head = ShardWeights::bytes(shard.draft_head(), shard, SizesInFile());
    return {
        .weight_bytes = ShardWeights::bytes(shard, device),
        .page_bytes = state.page_bytes,
        .window_page_bytes = state.window_page_bytes,
        .state_pool_bytes = limits.states * state.state_bytes,
        .working_bytes = DeviceExecutor::working_bytes(shard, device, limits) + options_.extra_working_bytes,
        .decode_bytes = ShardWeights::bytes(shard, SizesInFile()) - unread - draft_head};
  }

  const DeviceSizes& cpu_sizes(LoadMode mode) {
    std::unique_ptr<Device>& cpu = cpus_[mode];
    if (!cpu) cpu = make_cpu_device_for(mode, threads_);
    return *cpu;
  }

  Needs cpu_needs(const Plan& plan, const StepLimits& limits) {
    const DeclaredShard shard(spec_, plan.placement.cpu_shard());
    Needs needs = shard_needs(cpu_sizes(plan.load_mode), shard, limits);
    if (plan.load_mode == LoadMode::kMmap) {
      needs.mapped_bytes = ShardWeights::bytes(shard, SizesInFile()) - needs.weight_bytes;
      needs.weight_bytes += needs.mapped_bytes;
    }
    return needs;
  }

  CollectiveLimits collective(const StepLimits& limits) const {
    return collective_limits(spec_, limits, static_cast<int>(ranks_.size()));
  }

  Needs gpu_needs(const DeviceSizes& gpu, const DeclaredShard& declared, const StepLimits& limits) const {
    const Shard& shard = declared.shard();
    Needs needs = shard_needs(gpu, declared, limits);
    const bool has_tiers = options_.cache_ram_bytes != 0 || options_.cache_disk_bytes > 0;
    for (const uint64_t pool : {needs.page_bytes, needs.window_page_bytes, needs.state_pool_bytes}) {
      if (has_tiers && pool > 0) needs.working_bytes += 2 * CopyQueue::kGpuBufferBytes;  // One each way.
    }
    needs.runtime_bytes = kCudaStartBytes + kCudaLateBytes;
    if (!ranks_.empty()) {
      needs.working_bytes += collective(limits).result_bytes(gpu.activation_type());
      needs.runtime_bytes += collective(limits).outbox_bytes();  // With peer access.
    }
    needs.runtime_bytes += most_graphs(limits) * kCudaGraphLayerBytes * shard.layers.count;
    for (int layer = shard.layers.first; layer < shard.layers.end(); ++layer) {
      const RoutedExperts* experts = declared.layer(layer).experts();
      if (!experts) continue;
      needs.runtime_bytes += kCudaBlockBytes;  // Their buffer's last.
      needs.decode_bytes += read_per_token(layer, experts->held().count - shard.absent_experts[layer]);
    }
    return needs;
  }

  void add_ram_mlps(LoadMode mode, const DeviceSizes& gpu, const DeclaredShard& shard, Needs& ram) {
    const DeviceSizes& cpu = cpu_sizes(mode);
    ram.working_bytes += cpu.workspace_bytes(HostMlps::host_limits(shard));
    shard.for_each_block([&](const Declarations& block) {
      for (const auto& [matrix, use] : block.matrices) {
        if (use == Declarations::MatrixUse::kEmbedding && shard.embeds_from_ram())
          ram.weight_bytes += gpu.matrix_bytes(matrix->parts);
        if (use != Declarations::MatrixUse::kStreamed) continue;
        const uint64_t in_file = SizesInFile().matrix_bytes(matrix->parts);
        ram.decode_bytes += in_file;
        ram.weight_bytes += mode == LoadMode::kMmap ? in_file : cpu.matrix_bytes(matrix->parts);
        (mode == LoadMode::kMmap ? ram.mapped_bytes : ram.streamed_bytes) += in_file;
      }
    });
  }

  void add_ram_experts(const Plan& plan, Needs& ram) const {
    for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
      const int count = plan.placement.ram_experts[layer];
      const uint64_t bytes = count * footprint_.layers[layer].stored_bytes_each;
      ram.weight_bytes += bytes;
      if (plan.maps_experts()) ram.mapped_bytes += bytes;
      ram.decode_bytes += read_per_token(layer, count);
    }
    const RoutedExperts* of_head = whole_.draft_head().experts();
    if (!of_head || plan.placement.cpu_layers < std::ssize(spec_.layers)) return;
    const uint64_t bytes = of_head->count() * of_head->stored->front().bytes();
    ram.weight_bytes += bytes;
    if (plan.maps_experts()) ram.mapped_bytes += bytes;
  }

  // Of this many of a layer's experts, if all are equally likely.
  uint64_t read_per_token(int layer, int experts) const {
    const auto [count, bytes_each] = footprint_.layers[layer];
    return count == 0 ? 0 : bytes_each * experts * whole_.layer(layer).experts()->used / count;
  }

  uint64_t program_bytes(const Placement& placement, const StepLimits& limits) const {
    const uint64_t stages = cards_in_use(placement) + (placement.cpu_layers > 0 ? 1 : 0);
    const uint64_t sampling =
        Sampler::staging_bytes(limits) + (limits.has_draft_head ? 2 * DraftHead::staging_bytes(limits) : 0);
    const uint64_t staging = std::max<size_t>(ranks_.size(), 1) * sampling +
                             2 * stages * BatchUploader::device_bytes(limits) +
                             hidden_row_bytes(placement) * limits.tokens;
    const uint64_t relays = stages - 1 + (stages > 1 && limits.has_draft_head ? 1 : 0);
    const uint64_t relay = ranks_.empty() ? relays * Relay::kSlots * sizeof(float) * limits.tokens *
                                                spec_.width * spec_.residual_streams
                                          : ranks_.size() * collective(limits).outbox_bytes();
    return kProgramBytes + kBytesPerVocabularyEntry * spec_.vocab_size + staging + relay +
           (gpus_.empty() ? 0 : kCudaHostBytes);
  }

  // Of a row of hidden states on its way to the host. A model that generates text sends none.
  uint64_t hidden_row_bytes(const Placement& placement) const {
    if (!spec_.pooler) return 0;
    const DType type = cards_in_use(placement) > 0 ? gpus_.back()->activation_type() : DType::kF32;
    return stored_bytes(type, spec_.pooler->width);
  }

  // A matrix, or a layer's experts, stay mapped until they have been copied. On the CPU that adds to the peak
  // for the matrix that loads last, and for the first if little comes after it.
  uint64_t loading_bytes(const Plan& plan, const Needs& ram) const {
    const uint64_t output = stored_bytes_of(whole_, Declarations::MatrixUse::kLogits);
    if (plan.placement.cpu_layers == std::ssize(spec_.layers)) {
      if (plan.load_mode == LoadMode::kMmap) return 0;
      return whole_.is_tied() ? saturating_subtract(2 * output, ram.weight_bytes) : output;
    }
    uint64_t bytes = std::max(stored_bytes_of(whole_, Declarations::MatrixUse::kEmbedding), output);
    for (size_t layer = 0; layer < spec_.layers.size(); ++layer) {
      const auto [count, bytes_each] = footprint_.layers[layer];
      bytes = std::max(bytes, (count - plan.placement.ram_experts[layer]) * bytes_each);
    }
    return saturating_subtract(bytes, kCudaLateHostBytes);
  }

  const ModelSpec& spec_;
  std::vector<ModelSpec> ranks_;  // Empty without tensor parallelism.
  DeclaredShard whole_;
  std::span<const DeviceSizes* const> gpus_;
  int threads_;
  const PlanOptions& options_;
  Speculation speculation_;
  int widest_window_;
  Footprint footprint_;
  std::map<LoadMode, std::unique_ptr<Device>> cpus_;  // Only to be asked for sizes.
};

Plan plan_with_guesses(const ModelSpec& spec, int most_guesses, std::span<const double> tensor_shares,
                       const Machine& machine, std::span<const DeviceSizes* const> gpus, int threads,
                       const PlanOptions& options) {
  const Speculation speculation{.most_guesses = most_guesses, .uses_head = !spec.draft_head.empty()};
  const auto plan_exactly = [&](const PlanOptions& exact) {
    ModelSizer sizer(spec, tensor_shares, machine, gpus, threads, exact, speculation);
    Plan plan = make_plan(sizer.footprint(), machine, exact);
    plan.speculation = speculation;
    return plan;
  };
  if (!options.progressive) return plan_exactly(options);
  Plan plan = plan_stages(spec, options, !gpus.empty(), plan_exactly);
  if (!is_on_one_device(plan.placement)) {
    plan.report.refuse(
        "A progressive start needs the whole model on one device. Leave out --progressive, or give it a card "
        "with room for all layers and experts.");
  }
  return plan;
}

}  // namespace

Plan plan_model(const ModelSpec& spec, const Machine& machine, std::span<const DeviceSizes* const> gpus,
                int threads, const PlanOptions& options) {
  PlanOptions own = options;
  // A context that is too long may be meant for another model, and an encoder seldom comes alone.
  if ((spec.pooler || own.is_one_of_several) && own.max_model_len > spec.context_length)
    own.max_model_len = spec.context_length;
  Plan plan = plan_vision(spec, own, [&](const PlanOptions& settled) {
    return plan_split(spec, machine, settled, [&](std::span<const double> tensor_shares) {
      return plan_speculation(spec, own.speculation, [&](const ModelSpec& variant, int most_guesses) {
        return plan_with_guesses(variant, most_guesses, tensor_shares, machine, gpus, threads, settled);
      });
    });
  });
  if (spec.ngram_table) {
    plan.report.note(
        fmt::format("The n-gram table ({}) stays in its file, and is read a few rows a token. It needs no "
                    "RAM, but is quicker from the "
                    "page cache or an SSD.",
                    format_size(spec.ngram_table->bytes())));
  }
  if (spec.pooler) plan.report.decode.reset();  // It writes no tokens.
  return plan;
}

StepLimits step_limits(const ModelSpec& spec, const Plan& plan) {
  const int guesses = plan.speculation.most_guesses;
  return {.tokens = plan.max_num_batched_tokens,
          .sequences = plan.max_num_seqs,
          .samples = std::clamp(kLeastSamples, plan.max_num_seqs, plan.max_num_batched_tokens),
          .histories = std::min(kHistoriesPerStep, plan.max_num_seqs),
          .sequence_length = plan.max_model_len,
          .pages = plan.kv_pages,
          .vocab_size = spec.vocab_size,
          .states = plan.states,
          .window = plan.window,
          .window_pages = plan.window_pages,
          .tentative = guesses,
          .drafting = guesses > 0 ? std::min(plan.max_num_seqs, kMostDraftingSequences) : 0,
          .has_draft_head = plan.speculation.uses_head,
          .width = spec.width,
          .is_encoder = spec.is_encoder,
          .residual_streams = spec.residual_streams,
          .is_batch_invariant = plan.is_deterministic};
}

}  // namespace stoker
