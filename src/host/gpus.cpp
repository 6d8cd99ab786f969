#include "host/gpus.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include "host/resources.h"

namespace stoker {
namespace {

// The few parts of NVML's binary interface that are used, so that building needs none of NVIDIA's headers.
namespace nvml {

enum Status : int { kSuccess = 0, kNotSupported = 3, kFunctionNotFound = 13 };
using Card = struct OpaqueCard*;

constexpr int kMemoryClock = 2;
constexpr unsigned kTextLength = 96;
constexpr uint64_t kNotAvailable = ~uint64_t{0};

struct Memory {
  uint64_t total, free, used;
};

struct Process {
  unsigned id;
  uint64_t used_bytes;
  unsigned gpu_instance, compute_instance;
};

template <typename... Args>
struct Function {
  Function(void* library, const char* name) : address(library ? dlsym(library, name) : nullptr) {}
  Status operator()(Args... args) const {
    return address ? reinterpret_cast<Status (*)(Args...)>(address)(args...) : kFunctionNotFound;
  }
  void* address;
};

}  // namespace nvml

}  // namespace

struct GpuMonitor::Driver {
  // What CUDA can take as one device: a whole card, or one MIG device of a card.
  struct Unit {
    nvml::Card handle;
    bool is_mig;
    std::string number;              // Of the card.
    std::vector<std::string> uuids;  // Its card's, and a MIG device's own in both of its forms.

    bool is_named(const std::string& label) const {
      const bool is_uuid = label.starts_with("GPU-") || label.starts_with("MIG-");
      const auto is_abbreviated = [&](const std::string& whole) { return whole.starts_with(label); };
      return is_uuid ? std::ranges::any_of(uuids, is_abbreviated) : label == number;
    }
  };

  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);  // Stays loaded: it has threads.
  nvml::Function<> start{library, "nvmlInit_v2"};
  nvml::Function<> shut_down{library, "nvmlShutdown"};
  nvml::Function<unsigned*> count{library, "nvmlDeviceGetCount_v2"};
  nvml::Function<unsigned, nvml::Card*> card_at{library, "nvmlDeviceGetHandleByIndex_v2"};
  nvml::Function<nvml::Card, char*, unsigned> name{library, "nvmlDeviceGetName"};
  nvml::Function<nvml::Card, char*, unsigned> uuid{library, "nvmlDeviceGetUUID"};
  nvml::Function<nvml::Card, nvml::Memory*> memory{library, "nvmlDeviceGetMemoryInfo"};
  nvml::Function<nvml::Card, unsigned*> bus_bits{library, "nvmlDeviceGetMemoryBusWidth"};
  nvml::Function<nvml::Card, unsigned*> link_lanes{library, "nvmlDeviceGetCurrPcieLinkWidth"};
  nvml::Function<nvml::Card, unsigned*> top_link_generation{library, "nvmlDeviceGetMaxPcieLinkGeneration"};
  nvml::Function<nvml::Card, int, unsigned*> top_megahertz{library, "nvmlDeviceGetMaxClockInfo"};
  nvml::Function<nvml::Card, unsigned*, nvml::Process*> processes{library,
                                                                  "nvmlDeviceGetComputeRunningProcesses_v2"};
  nvml::Function<nvml::Card, unsigned*, unsigned*> mig_mode{library, "nvmlDeviceGetMigMode"};
  nvml::Function<nvml::Card, unsigned*> mig_count{library, "nvmlDeviceGetMaxMigDeviceCount"};
  nvml::Function<nvml::Card, unsigned, nvml::Card*> mig_at{library, "nvmlDeviceGetMigDeviceHandleByIndex"};
  nvml::Function<nvml::Card, unsigned*> gpu_instance{library, "nvmlDeviceGetGpuInstanceId"};
  nvml::Function<nvml::Card, unsigned*> compute_instance{library, "nvmlDeviceGetComputeInstanceId"};
  bool started = start() == nvml::kSuccess;
  std::vector<nvml::Card> cards = visible_cards();

  ~Driver() {
    if (started) shut_down();
  }

  static std::string read_text(const auto& function, nvml::Card card) {
    std::array<char, nvml::kTextLength + 1> text{};
    function(card, text.data(), nvml::kTextLength);
    return text.data();
  }

  void add_units(nvml::Card card, unsigned index, std::vector<Unit>& units) const {
    const std::string card_uuid = read_text(uuid, card);
    unsigned is_split = 0;
    unsigned after_reset = 0;
    mig_mode(card, &is_split, &after_reset);
    if (is_split == 0) return units.push_back({card, false, std::to_string(index), {card_uuid}});
    unsigned places = 0;
    mig_count(card, &places);
    for (unsigned place = 0; place < places; ++place) {
      nvml::Card device = nullptr;
      if (mig_at(card, place, &device) != nvml::kSuccess) continue;  // The place is empty.
      unsigned gpu_id = 0;
      unsigned compute_id = 0;
      gpu_instance(device, &gpu_id);
      compute_instance(device, &compute_id);
      const std::string by_ids = fmt::format("MIG-{}/{}/{}", card_uuid, gpu_id, compute_id);
      units.push_back({device, true, std::to_string(index), {card_uuid, read_text(uuid, device), by_ids}});
    }
  }

  static std::vector<Unit> choose_units(const std::vector<Unit>& units, const char* list) {
    std::vector<Unit> chosen;
    std::istringstream labels(list);
    for (std::string label; std::getline(labels >> std::ws, label, ',');) {
      const auto unit = std::ranges::find_if(units, [&](const Unit& one) { return one.is_named(label); });
      // CUDA too ignores the rest of the list from here.
      if (unit == units.end() || std::ranges::count(chosen, unit->handle, &Unit::handle) > 0) break;
      chosen.push_back(*unit);
    }
    return chosen;
  }

  std::vector<nvml::Card> visible_cards() const {
    unsigned total = 0;
    if (!started || count(&total) != nvml::kSuccess) return {};
    std::vector<Unit> units;
    for (unsigned index = 0; index < total; ++index) {
      if (nvml::Card card = nullptr; card_at(index, &card) == nvml::kSuccess) add_units(card, index, units);
    }
    if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) units = choose_units(units, list);
    // Beside a MIG device, CUDA offers no whole card.
    const bool has_mig = std::ranges::any_of(units, &Unit::is_mig);
    std::vector<nvml::Card> visible;
    for (const Unit& unit : units) {
      if (unit.is_mig == has_mig) visible.push_back(unit.handle);
    }
    return visible;
  }

  std::optional<double> bytes_per_second(nvml::Card card) const {
    unsigned bits = 0;
    unsigned megahertz = 0;
    bus_bits(card, &bits);
    top_megahertz(card, nvml::kMemoryClock, &megahertz);
    if (bits == 0 || megahertz == 0) return std::nullopt;
    return bits / 8.0 * megahertz * 1e6 * 2;  // Data moves on both edges of the clock.
  }

  // An idle card drops to the first generation, so this takes the highest that card and board share.
  std::optional<double> link_bytes_per_second(nvml::Card card) const {
    constexpr double kFirstGenerationLane = 250e6;  // Each generation doubles it.
    unsigned lanes = 0;
    unsigned generation = 0;
    link_lanes(card, &lanes);
    top_link_generation(card, &generation);
    if (lanes == 0 || generation == 0) return std::nullopt;
    return std::ldexp(lanes * kFirstGenerationLane, static_cast<int>(generation) - 1);
  }
};

GpuMonitor::GpuMonitor() : driver_(std::make_unique<Driver>()) {}
GpuMonitor::~GpuMonitor() = default;

std::vector<Gpu> GpuMonitor::read_cards() const {
  std::vector<Gpu> gpus;
  for (const nvml::Card card : driver_->cards) {
    nvml::Memory memory{};
    const nvml::Status status = driver_->memory(card, &memory);
    const bool is_unified = status == nvml::kNotSupported;
    if (is_unified) {
      const Ram ram = read_ram();
      memory.total = ram.total;
      memory.free = ram.available;
    } else if (status != nvml::kSuccess) {
      continue;
    }
    gpus.push_back({.name = Driver::read_text(driver_->name, card),
                    .total_bytes = memory.total,
                    .free_bytes = memory.free,
                    .is_unified = is_unified,
                    .bytes_per_second = driver_->bytes_per_second(card),
                    .link_bytes_per_second = driver_->link_bytes_per_second(card)});
  }
  return gpus;
}

std::optional<uint64_t> GpuMonitor::bytes_held_by(pid_t process_group) const {
  std::optional<uint64_t> bytes;
  for (const nvml::Card card : driver_->cards) {
    std::array<nvml::Process, 1024> processes{};
    unsigned count = processes.size();
    if (driver_->processes(card, &count, processes.data()) != nvml::kSuccess) continue;
    for (unsigned i = 0; i < count; ++i) {
      const nvml::Process& process = processes.at(i);
      const bool is_member = process.id != 0 && getpgid(static_cast<pid_t>(process.id)) == process_group;
      if (is_member && process.used_bytes != nvml::kNotAvailable) {
        bytes = bytes.value_or(0) + process.used_bytes;
      }
    }
  }
  return bytes;
}

}  // namespace stoker
