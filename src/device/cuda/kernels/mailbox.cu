#include <atomic>
#include <chrono>
#include <cstdint>

#include "device/cuda/kernels/deadline.cuh"
#include "device/cuda/kernels/launch.cuh"
#include "device/cuda/kernels/mailbox.h"

namespace stoker::cuda {
namespace {

constexpr int kThreads = 512;

// Asking the driver takes its lock, so it is asked only when something seems wrong.
constexpr std::chrono::seconds kPatience{1};

// Time enough for the host to read a layer's experts from a slow disk.
constexpr int kMostWaitSeconds = 120;

// Rounds so far, in pinned memory. Each side writes a cache line of its own.
struct Counters {
  alignas(128) uint32_t sent = 0;
  alignas(128) uint32_t replied = 0;
};

__device__ void carry(const Copy& copy) {
#pragma unroll 4
  for (size_t i = threadIdx.x; i < copy.bytes / sizeof(uint2); i += kThreads)
    static_cast<uint2*>(copy.to)[i] = __ldcv(static_cast<const uint2*>(copy.from) + i);
}

// A graph freezes its arguments, so the number of the round lives on the device.
__global__ __launch_bounds__(kThreads) void send_copies(Copy first, Copy second, uint32_t* round,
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

__global__ __launch_bounds__(kThreads) void fetch_copy(Copy copy, const uint32_t* round,
                                                       const volatile Counters* counters) {
  admit_next_kernel();
  await_earlier_kernels();
  if (threadIdx.x == 0) {
    const uint32_t awaited = __ldcv(round);
    spin_until<kMostWaitSeconds>([&] { return counters->replied == awaited; });
  }
  __syncthreads();
  carry(copy);
}

class PollingMailbox final : public Mailbox {
 public:
  explicit PollingMailbox(const Queue& queue)
      : queue_(queue),
        device_round_(allocate_on_gpu(queue, sizeof(uint32_t))),
        pinned_(allocate_pinned(sizeof(Counters))),
        counters_(new(pinned_.get()) Counters) {}

  void send(const std::array<Copy, 2>& copies) override {
    queue_.select();
    launch<send_copies>(queue_, {1, kThreads}, copies[0], copies[1], device_round(), counters_);
  }

  void fetch(const Copy& copy) override {
    queue_.select();
    launch<fetch_copy>(queue_, {1, kThreads}, copy, device_round(), counters_);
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

std::unique_ptr<Mailbox> make_mailbox(const Queue& queue) { return std::make_unique<PollingMailbox>(queue); }

}  // namespace stoker::cuda
