#pragma once

#include <future>
#include <optional>
#include <vector>

#include "device/cuda/matrix.h"
#include "device/cuda/uploader.h"

namespace stoker::cuda {

// Stored rows cross the bus on a stream of their own, into a ring of staging buffers on the GPU. From there
// the queue repacks them, so the copies run beside whatever it is still working on.
class WeightLoader {
 public:
  // What `widen` takes of the GPU's memory.
  static size_t widening_bytes(size_t ahead_bytes);

  explicit WeightLoader(const Queue& queue);

  // Lets copies get this far ahead of the queue.
  void widen(size_t ahead_bytes);

  std::unique_ptr<GpuMatrix> load(MatrixParts parts);
  std::unique_ptr<GpuMatrix> stream(MatrixParts parts, std::byte* place);  // As Device::stream_matrix.
  std::vector<ExpertWeights> load(std::span<const ExpertLoad> loads);

 private:
  struct StagingBuffer {
    Buffer memory;
    std::unique_ptr<Event> emptied;
  };

  struct PendingRows {
    std::vector<WeightView> sources;
    std::vector<PackBatch> batches;
    size_t bytes = 0;
  };

  struct Upload {
    Uploader::Reads reads;
    const StagingBuffer* buffer = nullptr;  // Null for bytes that go straight to their place.
    std::vector<PackBatch> batches;
  };

  std::unique_ptr<GpuMatrix> put(MatrixParts parts, std::byte* place, bool is_place_idle);
  void add_staging(size_t count);
  void add(PendingRows& pending, MatrixParts parts, const Weights& out);
  void flush(PendingRows& pending);
  void send(std::optional<Upload> next);
  void release_pages(MatrixParts parts);

  Queue queue_;
  Stream copies_;
  Event copied_;
  std::vector<StagingBuffer> staging_;
  size_t next_staging_ = 0;
  Uploader uploader_;
  std::optional<Upload> under_way_;  // Empty between calls.
  std::future<void> releasing_;
};

}  // namespace stoker::cuda
