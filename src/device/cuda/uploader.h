#pragma once

#include <span>
#include <vector>

#include "base/worker_pool.h"
#include "device/cuda/runtime.h"

namespace stoker::cuda {

// Moves weights from a mapped file to the GPU. One thread copies from the page cache at a fraction of the
// bus's speed, so several take turns on a small ring of pinned buffers.
class Uploader {
 public:
  using Bytes = std::span<const std::byte>;

  explicit Uploader(cudaStream_t stream);

  // Puts the sources one after the other, and returns once it has read them. The copy itself ends in the
  // stream's order.
  void upload(std::byte* destination, std::span<const Bytes> sources);

 private:
  struct Slot {
    std::byte* data;
    std::unique_ptr<Event> copied;
  };

  cudaStream_t stream_;
  int ordinal_ = 0;
  Buffer ring_;
  std::vector<Slot> slots_;
  size_t next_slot_ = 0;
  WorkerPool readers_;
};

}  // namespace stoker::cuda
