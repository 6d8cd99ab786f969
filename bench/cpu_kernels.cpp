// The speed of the CPU device's products and attention, on more data than the caches hold.
//
//   cpu_kernels [THREADS [TYPE|attention]...]

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <numeric>
#include <string_view>
#include <vector>

#include <fmt/core.h>

#include "base/arithmetic.h"
#include "base/units.h"
#include "device/cpu/cpu.h"

namespace stoker {
namespace {

constexpr int kTokens = 240;
constexpr int kInputs = 2048;
constexpr int kOutputs = 8192;
constexpr int kDepth = 4096;
constexpr HeadShape kHeads = {32, 8, 64};
constexpr size_t kBeyondCaches = 256 * kMiB;
constexpr WorkLimits kLimits = {kTokens, 1, kInputs, kOutputs, size_t{kInputs} * kOutputs, 1, kDepth, kHeads};

// The shortest of several runs, since other work on the machine only ever adds time.
template <typename Work>
double best_seconds(const Work& work) {
  Seconds best = Seconds::max();
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    best = std::min<Seconds>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

// As F32, F16 and BF16 these bytes are ordinary numbers.
constexpr std::byte kFiller{0x3c};

Buffer filled(Device& device, size_t bytes) {
  Buffer buffer = device.allocate(bytes);
  std::fill_n(buffer.get(), bytes, kFiller);
  return buffer;
}

void measure_products(Device& device, DType type) {
  const std::vector<std::byte> stored(stored_bytes(type, int64_t{kOutputs} * kInputs), kFiller);
  const StoredTensor tensor = {.type = type, .shape = {kOutputs, kInputs}, .bytes = stored};
  const StoredTensor* parts[] = {&tensor};
  std::vector<std::unique_ptr<Matrix>> matrices(divide_up(kBeyondCaches, stored.size()));
  const double load_seconds = best_seconds([&] { matrices[0] = device.load_matrix(parts); });
  for (auto& matrix : matrices) matrix = device.load_matrix(parts);
  const Buffer input = filled(device, sizeof(float) * kTokens * kInputs);

  fmt::print("{:7} load {:4.1f} GB/s", info(type).name, stored.size() / load_seconds / 1e9);
  for (const int tokens : {1, 4, 10, 16, kTokens}) {
    const size_t count = tokens == kTokens ? 2 : matrices.size();
    const double seconds = best_seconds([&] {
                             for (size_t i = 0; i < count; ++i)
                               device.multiply({input.get(), tokens, kInputs}, *matrices[i]);
                           }) /
                           count;
    fmt::print(" | {}: {:4.1f} GB/s {:3.0f} GMAC/s", tokens, stored.size() / seconds / 1e9,
               1e-9 * tokens * kInputs * kOutputs / seconds);
  }
  fmt::print("\n");
}

void measure_attention(Device& device, KvType type) {
  const size_t page_bytes = kv_page_bytes(kHeads.kv_heads, kHeads.head_dim, type);
  const size_t layer_bytes = page_bytes * kDepth / kPageTokens;
  const Buffer cache = filled(device, kBeyondCaches);
  const Buffer query = filled(device, sizeof(float) * kTokens * kInputs);
  const Buffer out = filled(device, sizeof(float) * kTokens * kInputs);
  std::vector<PageId> pages(kDepth / kPageTokens);
  std::iota(pages.begin(), pages.end(), 0);

  fmt::print("attention, {} KV at depth {}", type == KvType::kQ8 ? "Q8" : "F16", kDepth);
  for (const int tokens : {1, kTokens}) {
    const SequenceRows sequence = {.rows = tokens, .length = kDepth};
    const size_t layers = tokens == 1 ? kBeyondCaches / layer_bytes : 1;
    const double seconds = best_seconds([&] {
                             for (size_t layer = 0; layer < layers; ++layer) {
                               device.attend({.query = {query.get(), tokens, kInputs},
                                              .shape = kHeads,
                                              .pages = {cache.get() + layer * layer_bytes, page_bytes, type},
                                              .page_table = pages.data(),
                                              .sequences = &sequence,
                                              .sequence_count = 1,
                                              .most_rows = tokens,
                                              .out = {out.get(), tokens, kInputs}});
                             }
                           }) /
                           layers;
    fmt::print(" | {}: {:4.1f} GB/s {:3.0f} GMAC/s", tokens, layer_bytes / seconds / 1e9,
               2e-9 * tokens * kInputs * (kDepth - tokens / 2.0) / seconds);
  }
  fmt::print("\n");
}

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) {
  using namespace stoker;
  const std::vector<std::string_view> chosen(argv + std::min(argc, 2), argv + argc);
  const auto wanted = [&](std::string_view name) {
    return chosen.empty() || std::ranges::count(chosen, name) > 0;
  };
  const auto device = make_cpu_device(argc > 1 ? std::atoi(argv[1]) : 0);
  device->reserve_workspace(kLimits);
  fmt::print("{}\n", device->description());
  for (const DType type : supported_dtypes()) {
    if (wanted(info(type).name)) measure_products(*device, type);
  }
  for (const KvType type : {KvType::kHalf, KvType::kQ8}) {
    if (wanted("attention")) measure_attention(*device, type);
  }
}
