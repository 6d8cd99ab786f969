#include "plan/vision_plan.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include <fmt/core.h>

#include "base/units.h"
#include "device/cuda/cuda.h"
#include "runner/vision_runner.h"

namespace stoker {
namespace {

// Attention's time grows with the square of an image's tokens, and on a CPU this many take a minute or more.
constexpr int kModestImageTokens = 4096;
constexpr int kLeastImageTokens = 2048;  // A screenshot of 1920 by 1080 keeps its size.

// Images are not worth a context that is shorter than this, where a longer one could be had.
constexpr int kContextBeforeImages = 32768;

bool has_cuda_kernels(const VisionSpec& vision) {
  bool has_all = true;
  DeclaredShard(vision.tower, whole_model(vision.tower)).for_each_block([&](const Declarations& block) {
    for (const auto& matrix : block.matrices) has_all &= matrix.weight->inputs() % 8 == 0;
    if (const auto& heads = block.bidirectional_heads)
      has_all &= heads->head_dim % 8 == 0 && heads->head_dim <= kCudaMostEncoderHeadDim;
  });
  return has_all;
}

// The best first.
std::vector<VisionOptions> vision_choices(const VisionSpec& vision, const VisionOptions& asked,
                                          bool uses_gpu) {
  using enum VisionOptions::Place;
  const int usual = processor_for(vision, asked).usual_most_tokens();
  std::vector<VisionOptions> choices;
  const auto offer = [&](VisionOptions::Place place, int tokens) {
    VisionOptions choice = asked;
    choice.place = place;
    if (!asked.most_tokens && tokens < usual)
      choice.most_tokens = std::max(tokens, asked.least_tokens.value_or(0));
    const bool is_new =
        choices.empty() || choices.back().place != place || choices.back().most_tokens != choice.most_tokens;
    if (is_new) choices.push_back(choice);
  };
  if (uses_gpu && (asked.place == kGpu || (asked.place == kAuto && has_cuda_kernels(vision)))) {
    for (const int tokens : {usual, kModestImageTokens, kLeastImageTokens}) offer(kGpu, tokens);
    if (asked.place == kGpu) return choices;
  }
  if (!uses_gpu) offer(kCpu, kModestImageTokens);
  offer(kCpu, kLeastImageTokens);
  return choices;
}

int64_t count_ram_experts(const Plan& plan) {
  return std::accumulate(plan.placement.ram_experts.begin(), plan.placement.ram_experts.end(), int64_t{0});
}

bool serves_text_as_well(const Plan& plan, const Plan& without) {
  return plan.report.verdict() <= without.report.verdict() && plan.load_mode == without.load_mode &&
         plan.placement.cpu_layers <= without.placement.cpu_layers &&
         plan.placement.ram_mlp_count() <= without.placement.ram_mlp_count() &&
         plan.placement.splits_tensors() == without.placement.splits_tensors() &&
         count_ram_experts(plan) <= count_ram_experts(without) &&
         plan.speculation.uses_head == without.speculation.uses_head &&
         plan.speculation.most_guesses == without.speculation.most_guesses &&
         // The usual step. The longer ones of a large card are worth less than the encoder.
         plan.max_prefill_beside_decodes >= without.max_prefill_beside_decodes &&
         plan.max_model_len >= std::min(without.max_model_len, kContextBeforeImages);
}

// Images beyond the least size must cost no context, and little of the cache.
bool has_room_to_spare(const Plan& plan, const Plan& without) {
  return plan.max_model_len >= without.max_model_len && plan.kv_bytes >= without.kv_bytes / 10 * 9;
}

Plan with_encoder(Plan plan, const VisionSpec& vision, const VisionOptions& settled) {
  plan.vision = settled;
  const bool is_on_gpu = vision_card(settled, plan.placement).has_value();
  plan.report.note(
      fmt::format("The vision encoder runs on the {}, and an image takes up to {} tokens. See "
                  "{}--image-max-tokens and --limit-mm-per-prompt.",
                  is_on_gpu ? "GPU" : "CPU", format_count(processor_for(vision, settled).usual_most_tokens()),
                  is_on_gpu || plan.report.gpus.empty() ? "" : "--vision-device, "));
  return plan;
}

}  // namespace

Plan plan_vision(const ModelSpec& spec, const PlanOptions& options,
                 const std::function<Plan(const PlanOptions&)>& plan_with) {
  PlanOptions settled = options;
  settled.vision.most_images = 0;
  Plan without = plan_with(settled);
  if (options.vision.most_images == 0 || without.report.verdict() == Verdict::kRefuse) return without;
  if (!spec.vision) {
    if (!spec.vision_fault.empty())
      without.report.note("The vision encoder is left out. " + spec.vision_fault);
    return without;
  }

  const bool uses_gpu = without.placement.cpu_layers < std::ssize(spec.layers);
  const bool is_required = options.vision.is_required || options.vision.place != VisionOptions::Place::kAuto;
  const std::vector<VisionOptions> choices = vision_choices(*spec.vision, options.vision, uses_gpu);
  for (auto choice = choices.begin(); choice != choices.end(); ++choice) {
    settled.vision = *choice;
    Plan plan = plan_with(settled);
    const bool is_last = choice + 1 == choices.end();
    const bool is_least = is_last || choice[1].place != choice->place;
    const bool is_good = serves_text_as_well(plan, without) && (is_least || has_room_to_spare(plan, without));
    if (is_good || (is_last && is_required)) return with_encoder(std::move(plan), *spec.vision, *choice);
  }
  without.report.note(
      "The vision encoder is left out, to keep the room for weights and context. --vision-device cpu loads "
      "it.");
  return without;
}

void add_vision_needs(const VisionSpec& vision, const VisionOptions& settled, const Placement& placement,
                      std::span<const DeviceSizes* const> gpus, const DeviceSizes& cpu, ModelNeeds& needs) {
  const std::optional<size_t> card = vision_card(settled, placement);
  const DeviceSizes& device = card ? *gpus[*card] : cpu;
  Needs& memory = card ? needs.gpus[*card] : needs.ram;
  memory.weight_bytes += VisionRunner::weight_bytes(vision, device);
  memory.working_bytes += VisionRunner::working_bytes(vision, processor_for(vision, settled), device);
  if (card) memory.runtime_bytes += kCudaSecondStreamBytes;
  needs.ram.working_bytes += image_cache_bytes(vision, settled);
}

std::optional<size_t> vision_card(const VisionOptions& settled, const Placement& placement) {
  const auto first = std::ranges::find_if(placement.gpu_layers, [](int layers) { return layers > 0; });
  if (settled.place != VisionOptions::Place::kGpu || first == placement.gpu_layers.end()) return std::nullopt;
  return first - placement.gpu_layers.begin();
}

uint64_t image_cache_bytes(const VisionSpec& vision, const VisionOptions& settled) {
  const uint64_t largest =
      sizeof(float) * processor_for(vision, settled).most_tokens() * vision.embedding_width;
  return std::max(largest, std::min(8 * largest, 256 * kMiB));
}

}  // namespace stoker
