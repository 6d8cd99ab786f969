#pragma once

#include <cstddef>

#include <cuda_runtime_api.h>

#include "device/device.h"

namespace stoker::cuda {

// Throws Error, naming what was attempted.
void check(cudaError_t status, const char* action);

// The least shared memory that a card from Ampere on gives one block: that of sm_86, sm_89 and sm_120.
constexpr int kLeastSharedBytes = 101376;

// Where kernels are queued, and the facts of the card that decide their shapes.
struct Queue {
  int ordinal = 0;
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  bool overlaps_launches = false;    // Programmatic dependent launch: sm_90 and later.
  bool is_hopper = false;            // Warpgroup products and the copy engine: code built for sm_90a.
  bool has_slow_float_sums = false;  // GeForce chips multiply BF16 at a quarter of int8's rate, not half.
  bool is_batch_invariant = false;   // As in WorkLimits.

  // CUDA keeps a current card for each thread, and one thread may feed several.
  void select() const { check(cudaSetDevice(ordinal), "select the GPU"); }
};

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

using Stream = Owned<cudaStream_t>;
Stream make_stream(int priority = 0);

Buffer allocate_uncleared(size_t bytes);
Buffer allocate_on_gpu(const Queue& queue, size_t bytes);  // Zeroed in the queue's order.
Buffer allocate_pinned(size_t bytes);

class Event final : public Fence {
 public:
  explicit Event(cudaStream_t stream);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() override;

  void place() override;
  void wait() override;
  void hold_back(cudaStream_t other) const;  // What `other` is given from now on waits for this place.

 private:
  cudaStream_t stream_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace stoker::cuda
