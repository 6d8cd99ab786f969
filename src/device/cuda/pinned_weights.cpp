#include "device/cuda/pinned_weights.h"

#include <algorithm>
#include <map>
#include <mutex>

#include <unistd.h>

#include "base/arithmetic.h"
#include "base/log.h"

namespace stoker::cuda {
namespace {

using Bytes = std::span<const std::byte>;

std::mutex pinned_mutex;
std::map<const std::byte*, const std::byte*, std::greater<>> pinned_ends;  // By their starts.

const std::byte* end_of(Bytes bytes) { return bytes.data() + bytes.size(); }

// No page may be pinned twice, so weights that share one become a single range.
std::vector<Bytes> whole_pages(std::vector<Bytes> weights) {
  const size_t page = sysconf(_SC_PAGESIZE);
  std::ranges::sort(weights, {}, &Bytes::data);
  std::vector<Bytes> ranges;
  for (const Bytes bytes : weights) {
    const std::byte* first = bytes.data() - reinterpret_cast<uintptr_t>(bytes.data()) % page;
    if (ranges.empty() || first > end_of(ranges.back())) ranges.emplace_back(first, 0);
    const size_t size = round_up<size_t>(end_of(bytes) - ranges.back().data(), page);
    ranges.back() = {ranges.back().data(), std::max(size, ranges.back().size())};
  }
  return ranges;
}

struct PinnedRanges {
  std::vector<const std::byte*> starts;

  ~PinnedRanges() {
    const std::scoped_lock lock(pinned_mutex);
    for (const std::byte* start : starts) {
      pinned_ends.erase(start);
      cudaHostUnregister(const_cast<std::byte*>(start));
    }
  }
};

}  // namespace

Pin pin_weights(const Queue& queue, std::vector<Bytes> weights) {
  queue.select();
  auto pinned = std::make_shared<PinnedRanges>();
  for (const Bytes range : whole_pages(std::move(weights))) {
    const cudaError_t status = cudaHostRegister(const_cast<std::byte*>(range.data()), range.size(),
                                                cudaHostRegisterPortable | cudaHostRegisterReadOnly);
    if (status != cudaSuccess) {
      cudaGetLastError();
      log::info("Not all weights in RAM could be pinned ({}), so prompts are read more slowly.",
                cudaGetErrorString(status));
      break;
    }
    const std::scoped_lock lock(pinned_mutex);
    pinned_ends.emplace(range.data(), end_of(range));
    pinned->starts.push_back(range.data());
  }
  return pinned;
}

bool is_pinned(Bytes bytes) {
  const std::scoped_lock lock(pinned_mutex);
  const auto range = pinned_ends.lower_bound(bytes.data());
  return range != pinned_ends.end() && end_of(bytes) <= range->second;
}

}  // namespace stoker::cuda
