#include "plan/devices.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/log.h"
#include "base/text_lists.h"
#include "device/cpu/cpu.h"
#include "device/cuda/cuda.h"
#include "host/resources.h"
#include "plan/footprint.h"
#include "plan/limits.h"

namespace stoker {
namespace {

constexpr size_t kMostCards = 16;

// A card with less free memory is busy, or would hold little beside its own buffers.
constexpr uint64_t kLeastUsefulBytes = 3 * kGiB;

std::optional<int> card_number(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  uint8_t number = 0;
  const auto [rest, error] = std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), number);
  if (error != std::errc() || rest != name.data() + name.size()) return std::nullopt;
  return number;
}

}  // namespace

DeviceChoice DeviceChoice::parse(std::string_view text) {
  if (text == "auto") return {};
  if (text == "cuda") return {.is_automatic = false};
  DeviceChoice choice{.cards = {}, .is_automatic = false};
  if (text == "cpu") return choice;
  for (const std::string_view name : split_at_commas(text)) {
    const std::optional<int> number = card_number(name);
    if (!number) fail("'{}' is not one of auto, cpu, cuda, cuda:N, or a list such as cuda:0,cuda:1.", text);
    choice.cards.push_back(*number);
  }
  if (choice.cards.size() > kMostCards) fail("{} cards are more than {}.", choice.cards.size(), kMostCards);
  return choice;
}

Machine::Card DeviceChoice::describe(int ordinal, const Gpu& gpu) const {
  return {gpu.name.empty() ? fmt::format("cuda:{}", ordinal) : fmt::format("cuda:{} ({})", ordinal, gpu.name),
          gpu.free_bytes / std::ranges::count(cards, ordinal), gpu.is_unified, gpu.bytes_per_second,
          gpu.link_bytes_per_second};
}

bool DeviceChoice::may_grow(const PlanOptions& options) const {
  return is_automatic && !is_counted && !options.progressive && !options.places_experts();
}

DeviceChoice DeviceChoice::grown_for(const ModelSpec& spec, std::span<const Gpu> listed, int threads,
                                     const PlanOptions& options) const {
  if (!may_grow(options) || listed.size() < 2 || why_no_cuda(cards.front())) return *this;
  const auto suffices = [&](const DeviceChoice& choice) {
    Machine machine{.ram_bytes = read_ram().total};
    for (const int ordinal : choice.cards) machine.gpus.push_back(choice.describe(ordinal, listed[ordinal]));
    const Plan plan =
        plan_model(spec, machine, std::vector(choice.cards.size(), &cuda_sizes()), threads, options);
    // Layers that the user has put on the CPU are no reason for more cards.
    const bool has_spilled = options.n_gpu_layers.value_or(INT32_MAX) >= std::ssize(spec.layers) &&
                             plan.placement.has_ram_weights();
    return plan.report.fits_gpus() && !has_spilled &&
           plan.max_model_len >=
               std::min(options.max_model_len.value_or(kContextBeforeSpeed), spec.context_length);
  };
  DeviceChoice grown = *this;
  for (int ordinal = 1; ordinal < std::ssize(listed) && grown.cards.size() < kMostRanks; ++ordinal) {
    if (listed[ordinal].free_bytes < kLeastUsefulBytes || why_no_cuda(ordinal)) continue;
    if (options.split_mode != SplitMode::kTensor && suffices(grown)) break;
    grown.cards.push_back(ordinal);
  }
  return grown;
}

Devices Devices::open(const DeviceChoice& choice, int threads) {
  Devices devices{.machine = {.ram_bytes = read_ram().total}, .threads = threads};
  if (choice.cards.empty()) return devices;
  if (const std::optional<std::string> obstacle = why_no_cuda(choice.cards.front());
      obstacle && choice.is_automatic) {
    log::info("Running on the CPU: {}.", *obstacle);
    return devices;
  }
  const std::vector<Gpu> listed = GpuMonitor().read_cards();
  for (const int ordinal : choice.cards) {
    if (!listed.empty() && ordinal >= std::ssize(listed)) {
      fail("--device names cuda:{}, but the last card is cuda:{}.", ordinal, listed.size() - 1);
    }
    devices.gpus.push_back(make_cuda_device(ordinal));
  }
  for (size_t i = 0; i < choice.cards.size(); ++i) {
    Gpu gpu = listed.empty() ? Gpu{} : listed[choice.cards[i]];
    gpu.free_bytes = devices.gpus[i]->free_bytes() + kCudaStartBytes;
    devices.machine.gpus.push_back(choice.describe(choice.cards[i], gpu));
  }
  return devices;
}

CpuLayout cpu_layout_for(LoadMode mode) {
  if (mode == LoadMode::kMmap) return CpuLayout::kStored;
  return mode == LoadMode::kMlock ? CpuLayout::kLocked : CpuLayout::kPacked;
}

std::unique_ptr<Device> make_cpu_device_for(LoadMode mode, int threads) {
  return make_cpu_device(threads, std::nullopt, cpu_layout_for(mode));
}

}  // namespace stoker
