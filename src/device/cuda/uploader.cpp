#include "device/cuda/uploader.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>

#include "base/arithmetic.h"
#include "base/units.h"

namespace stoker::cuda {
namespace {

constexpr size_t kReaders = 12;
constexpr size_t kSlotsPerReader = 2;
constexpr size_t kSlotBytes = 2 * kMiB;  // Pinning costs half a second per GiB.

}  // namespace

Uploader::Uploader(cudaStream_t stream)
    : stream_(stream), ring_(allocate_pinned(kReaders * kSlotsPerReader * kSlotBytes)) {
  for (size_t i = 0; i < kReaders * kSlotsPerReader; ++i) {
    slots_.push_back({ring_.get() + i * kSlotBytes, std::make_unique<Event>(stream)});
  }
}

void Uploader::upload(std::byte* destination, std::span<const std::byte> bytes) {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "name the current GPU");
  std::atomic<size_t> next = 0;
  const auto read = [&](size_t reader) {
    check(cudaSetDevice(ordinal), "select the GPU");
    for (size_t turn = 0;; ++turn) {
      const size_t offset = next.fetch_add(kSlotBytes);
      if (offset >= bytes.size()) return;
      const size_t size = std::min(kSlotBytes, bytes.size() - offset);
      const Slot& slot = slots_[reader * kSlotsPerReader + turn % kSlotsPerReader];
      slot.copied->wait();
      std::memcpy(slot.data, bytes.data() + offset, size);
      check(cudaMemcpyAsync(destination + offset, slot.data, size, cudaMemcpyHostToDevice, stream_), "copy weights");
      slot.copied->place();
    }
  };
  std::vector<std::future<void>> others;
  for (size_t reader = 1; reader < std::min(kReaders, divide_up(bytes.size(), kSlotBytes)); ++reader) {
    others.push_back(std::async(std::launch::async, read, reader));
  }
  read(0);
  for (auto& other : others) other.get();
}

}  // namespace stoker::cuda
