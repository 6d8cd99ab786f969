// The speed of the CPU's mix_experts at the size of Qwen3-30B-A3B, on more data than the caches hold.
//
//   expert_kernels [THREADS [TYPE]...]

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "base/units.h"
#include "device/cpu/cpu.h"

namespace stoker {
namespace {

constexpr int kWidth = 2048;
constexpr int kHidden = 768;
constexpr int kUsed = 8;
constexpr int kMostTokens = 32;
constexpr size_t kBeyondCaches = 768 * kMiB;
constexpr std::byte kFiller{0x3c};  // As F32, F16 and BF16 these bytes are ordinary numbers.

struct Work {
  int tokens;   // All choose the same experts.
  int present;  // Of the chosen.
};

class ExpertBench {
 public:
  explicit ExpertBench(Device& device)
      : device_(device),
        weights_(device.allocate(kBeyondCaches)),
        input_(size_t{kMostTokens} * kWidth, 0.5F) {
    std::fill_n(weights_.get(), kBeyondCaches, kFiller);
    for (int i = 0; i < kMostTokens * kUsed; ++i) choices_.push_back({i % kUsed, 1.0F / kUsed});
  }

  void measure(DType type) {
    const size_t matrix_bytes = stored_bytes(type, int64_t{kWidth} * kHidden);
    fmt::print("{:7}", info(type).name);
    for (const Work work : {Work{1, 1}, {1, 4}, {1, kUsed}, {kMostTokens, kUsed}}) {
      const double seconds = median_seconds(type, work);
      fmt::print(" | {} x {}: {:5.0f} us {:5.1f} GB/s {:4.0f} GMAC/s", work.tokens, work.present,
                 1e6 * seconds, 3e-9 * work.present * matrix_bytes / seconds,
                 3e-9 * work.tokens * work.present * kWidth * kHidden / seconds);
    }
    fmt::print("\n");
  }

 private:
  double median_seconds(DType type, Work work) {
    const size_t matrix_bytes = stored_bytes(type, int64_t{kWidth} * kHidden);
    const size_t calls =
        std::min<size_t>(kBeyondCaches / (3 * matrix_bytes * work.present), 256 / work.tokens);
    const std::byte* next = weights_.get();
    const auto matrix = [&](int rows, int columns) -> StoredTensor {
      return {.type = type,
              .shape = {rows, columns},
              .bytes = {std::exchange(next, next + matrix_bytes), matrix_bytes}};
    };
    std::vector<Seconds> times;
    while (times.size() < calls) {
      StoredExpert stored[kUsed];
      ExpertWeights experts[kUsed];
      for (int i = 0; i < work.present; ++i) {
        stored[i] = {matrix(kHidden, kWidth), matrix(kHidden, kWidth), matrix(kWidth, kHidden)};
        const ExpertLoad load{&stored[i]};
        experts[i] = device_.load_experts({&load, 1}).front();
      }
      const auto start = std::chrono::steady_clock::now();
      device_.mix_experts({.input = {input_.data(), work.tokens, kWidth},
                           .choices = {choices_.data(), work.tokens, kUsed},
                           .shape = {kWidth, kHidden, type, type, type},
                           .experts = experts,
                           .expert_count = kUsed});
      times.emplace_back(std::chrono::steady_clock::now() - start);
    }
    std::ranges::sort(times);
    return times[calls / 2].count();
  }

  Device& device_;
  Buffer weights_;
  std::vector<float> input_;
  std::vector<ExpertChoice> choices_;
};

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) {
  using namespace stoker;
  const std::vector<std::string_view> chosen(argv + std::min(argc, 2), argv + argc);
  const auto device = make_cpu_device(argc > 1 ? std::atoi(argv[1]) : 0);
  device->reserve_workspace({.tokens = kMostTokens, .experts = {kUsed, kUsed, kWidth, kHidden}});
  fmt::print("{}; tokens x experts\n", device->description());
  ExpertBench bench(*device);
  for (const DType type : supported_dtypes()) {
    if (chosen.empty() || std::ranges::count(chosen, info(type).name) > 0) bench.measure(type);
  }
}
