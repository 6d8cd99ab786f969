#include "device/cuda/uploader.h"

#include <algorithm>
#include <future>

#include "base/arithmetic.h"
#include "base/units.h"

namespace stoker::cuda {
namespace {

// Twelve readers with slots of 2 MiB fill an H100's bus. With a quarter of that size, the driver's calls
// halve it.
constexpr int kReaders = 12;
constexpr size_t kSlots = size_t{2} * kReaders;
constexpr size_t kSlotBytes = 2 * kMiB;

// Gives every reader the same number of turns, or some would idle through the last.
size_t bytes_per_slot(std::span<const Uploader::Bytes> sources) {
  size_t bytes = 0;
  for (const Uploader::Bytes source : sources) bytes += source.size();
  const size_t turns = std::max<size_t>(round_up(divide_up(bytes, kSlotBytes), size_t{kReaders}), 1);
  return std::max(round_up(divide_up(bytes, turns), size_t{4096}), kSlotBytes / 4);
}

// Cuts the sources anew, into runs of one slot each.
std::vector<std::vector<Uploader::Bytes>> cut_into_slots(std::span<const Uploader::Bytes> sources,
                                                         size_t slot_bytes) {
  std::vector<std::vector<Uploader::Bytes>> slots;
  size_t room = 0;
  for (Uploader::Bytes rest : sources) {
    while (!rest.empty()) {
      if (room == 0) {
        slots.emplace_back();
        room = slot_bytes;
      }
      const size_t taken = slots.back().emplace_back(rest.first(std::min(room, rest.size()))).size();
      rest = rest.subspan(taken);
      room -= taken;
    }
  }
  return slots;
}

}  // namespace

Uploader::Uploader(const Queue& card, cudaStream_t stream)
    : card_(card), stream_(stream), ring_(allocate_pinned(kSlots * kSlotBytes)), readers_(kReaders) {
  for (size_t i = 0; i < kSlots; ++i)
    slots_.push_back({ring_.get() + i * kSlotBytes, std::make_unique<Event>(stream)});
}

Uploader::Reads Uploader::start(std::byte* destination, std::span<const Bytes> sources) {
  const size_t slot_bytes = bytes_per_slot(sources);
  Reads reads;
  for (std::vector<Bytes>& runs : cut_into_slots(sources, slot_bytes)) {
    Slot& slot = slots_[next_slot_++ % kSlots];
    if (slot.read.valid()) slot.read.wait();
    const auto read =
        std::make_shared<std::packaged_task<void()>>([this, &slot, destination, runs = std::move(runs)] {
          card_.select();
          slot.copied->wait();
          std::byte* end = slot.data;
          // Not ranges::copy, which GCC 12 turns into a loop over bytes.
          for (const Bytes run : runs) end = std::copy_n(run.data(), run.size(), end);
          check(cudaMemcpyAsync(destination, slot.data, end - slot.data, cudaMemcpyHostToDevice, stream_),
                "copy weights");
          slot.copied->place();
        });
    slot.read = reads.emplace_back(read->get_future());
    readers_.run([read] { (*read)(); });
    destination += slot_bytes;
  }
  return reads;
}

void Uploader::finish(const Reads& reads) {
  for (const auto& read : reads) read.wait();
  for (const auto& read : reads) read.get();
}

}  // namespace stoker::cuda
