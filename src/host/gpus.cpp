#include "host/gpus.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>

#include <dlfcn.h>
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
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);  // Stays loaded: it has threads.
  nvml::Function<> start{library, "nvmlInit_v2"};
  nvml::Function<> shut_down{library, "nvmlShutdown"};
  nvml::Function<unsigned*> count{library, "nvmlDeviceGetCount_v2"};
  nvml::Function<unsigned, nvml::Card*> card_at{library, "nvmlDeviceGetHandleByIndex_v2"};
  nvml::Function<nvml::Card, char*, unsigned> name{library, "nvmlDeviceGetName"};
  nvml::Function<nvml::Card, char*, unsigned> uuid{library, "nvmlDeviceGetUUID"};
  nvml::Function<nvml::Card, nvml::Memory*> memory{library, "nvmlDeviceGetMemoryInfo"};
  nvml::Function<nvml::Card, unsigned*> bus_bits{library, "nvmlDeviceGetMemoryBusWidth"};
  nvml::Function<nvml::Card, int, unsigned*> top_megahertz{library, "nvmlDeviceGetMaxClockInfo"};
  nvml::Function<nvml::Card, unsigned*, nvml::Process*> processes{library,
                                                                  "nvmlDeviceGetComputeRunningProcesses_v2"};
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

  // By its number, or by the start of its UUID.
  nvml::Card find_card(const std::string& label, unsigned total) const {
    for (unsigned index = 0; index < total; ++index) {
      nvml::Card card = nullptr;
      if (card_at(index, &card) != nvml::kSuccess) continue;
      if (label == std::to_string(index)) return card;
      if (label.starts_with("GPU-") && read_text(uuid, card).starts_with(label)) return card;
    }
    return nullptr;
  }

  std::vector<nvml::Card> visible_cards() const {
    unsigned total = 0;
    if (!started || count(&total) != nvml::kSuccess) return {};
    std::vector<nvml::Card> visible;
    if (const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES")) {
      std::istringstream labels(chosen);
      for (std::string label; std::getline(labels >> std::ws, label, ',');) {
        const nvml::Card card = find_card(label, total);
        if (card == nullptr || std::ranges::count(visible, card) > 0) break;  // CUDA ignores the rest too.
        visible.push_back(card);
      }
    } else {
      for (unsigned index = 0; index < total; ++index) {
        if (nvml::Card card = nullptr; card_at(index, &card) == nvml::kSuccess) visible.push_back(card);
      }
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
                    .bytes_per_second = driver_->bytes_per_second(card)});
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
