#pragma once

#include <span>

#include "device/cuda/runtime.h"

namespace stoker::cuda {

// Moves weights from a mapped file to the GPU. One thread copies from the page cache at a fraction of the
// bus's speed, so several take turns on a small ring of pinned buffers.
class Uploader {
 public:
  explicit Uploader(cudaStream_t stream);

  // Returns once `bytes` has been read. The copy itself ends in the stream's order.
  void upload(std::byte* destination, std::span<const std::byte> bytes);

 private:
  struct Slot {
    std::byte* data;
    std::unique_ptr<Event> copied;
  };

  cudaStream_t stream_;
  Buffer ring_;
  std::vector<Slot> slots_;
};

}  // namespace stoker::cuda
