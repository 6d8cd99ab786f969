#include <atomic>
#include <chrono>
#include <cstdint>

#include "device/cuda/kernels/courier.h"
#include "device/cuda/kernels/launch.cuh"

namespace stoker::cuda {
namespace {

constexpr int kThreads = 512;

// Asking the driver takes its lock, so it is asked only when something seems wrong.
constexpr std::chrono::seconds kPatience{1};

// Rounds so far, in pinned memory. Each side writes a cache line of its own.
struct Counters {
  alignas(128) uint32_t sent = 0;
  alignas(128) uint32_t replied = 0;
};

__device__ void carry(const Parcel& parcel) {
#pragma unroll 4
  for (size_t i = threadIdx.x; i < parcel.bytes / sizeof(uint2); i += kThreads)
    static_cast<uint2*>(parcel.to)[i] = __ldcv(static_cast<const uint2*>(parcel.from) + i);
}

// A recording freezes its arguments, so the number of the round lives on the device.
__global__ __launch_bounds__(kThreads) void send_parcels(Parcel first, Parcel second, uint32_t* round,
                                                         volatile Counters* counters) {
  admit_next_kernel();
  await_earlier_kernels();
  carry(first);
  carry(second);
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence_system();
  counters->sent = ++*round;
}

__global__ __launch_bounds__(kThreads) void fetch_parcel(Parcel parcel, const uint32_t* round,
                                                         const volatile Counters* counters) {
  admit_next_kernel();
  await_earlier_kernels();
  if (threadIdx.x == 0) {
    for (const uint32_t awaited = __ldcv(round); counters->replied != awaited;) {
    }
    __threadfence_system();
  }
  __syncthreads();
  carry(parcel);
}

class PollingCourier final : public Courier {
 public:
  explicit PollingCourier(const Queue& queue)
      : queue_(queue),
        device_round_(allocate_on_gpu(queue, sizeof(uint32_t))),
        pinned_(allocate_pinned(sizeof(Counters))),
        counters_(new(pinned_.get()) Counters) {}

  void send(const std::array<Parcel, 2>& parcels) override {
    queue_.select();
    launch<send_parcels>(queue_, {1, kThreads}, parcels[0], parcels[1], device_round(), counters_);
  }

  void fetch(const Parcel& parcel) override {
    queue_.select();
    launch<fetch_parcel>(queue_, {1, kThreads}, parcel, device_round(), counters_);
  }

  void receive() override {
    ++round_;
    auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (std::atomic_ref(counters_->sent).load(std::memory_order_acquire) != round_) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      const cudaError_t status = cudaStreamQuery(queue_.stream);
      if (status != cudaErrorNotReady) check(status, "finish its work");
      deadline += kPatience;
    }
  }

  void reply() override { std::atomic_ref(counters_->replied).store(round_, std::memory_order_release); }

 private:
  uint32_t* device_round() const { return reinterpret_cast<uint32_t*>(device_round_.get()); }

  Queue queue_;
  Buffer device_round_;
  Buffer pinned_;
  Counters* counters_;
  uint32_t round_ = 0;
};

}  // namespace

std::unique_ptr<Courier> make_courier(const Queue& queue) { return std::make_unique<PollingCourier>(queue); }

}  // namespace stoker::cuda
