#pragma once

#include <future>
#include <span>
#include <vector>

#include "base/worker_pool.h"
#include "device/cuda/runtime.h"

namespace stoker::cuda {

// Moves weights from a mapped file to the GPU. One thread copies from the page cache at a fraction of the
// bus's speed, so several take turns on a small ring of pinned buffers. Weights that are pinned themselves go
// directly.
class Uploader {
 public:
  using Reads = std::vector<std::shared_future<void>>;

  static constexpr size_t kMostRowBytes = size_t{512} << 10;

  // Of a view as it arrives: in blocks of its assembled type.
  static size_t row_bytes(const WeightView& view);

  Uploader(const Queue& card, cudaStream_t stream);

  // Puts the sources one after the other. Once `finish` has returned they have been read, and their copies
  // are in the stream.
  Reads start(std::byte* destination, std::span<const WeightView> sources);
  static void finish(const Reads& reads);

 private:
  struct Slot {
    std::byte* data;
    std::unique_ptr<Event> copied;
    std::shared_future<void> read;
  };

  std::byte* stage(std::byte* destination, std::span<const WeightView> sources,
                   Reads& reads);  // Returns its end.

  Queue card_;
  cudaStream_t stream_;
  Buffer ring_;
  std::vector<Slot> slots_;
  size_t next_slot_ = 0;
  WorkerPool readers_;
};

}  // namespace stoker::cuda
