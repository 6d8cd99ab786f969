#include "device/cuda/runtime.h"

#include "base/error.h"
#include "base/units.h"

namespace stoker::cuda {

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA failed to {}: {}.", action, cudaGetErrorString(status));
}

Stream make_stream(int priority) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "create a stream");
  return {stream, cudaStreamDestroy};
}

Buffer allocate_uncleared(size_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("the GPU has no room for another {}. Stop other programs that use it, or choose a smaller model.",
         format_size(bytes));
  }
  check(status, "allocate memory");
  return {static_cast<std::byte*>(data), cudaFree};
}

Buffer allocate_on_gpu(const Queue& queue, size_t bytes) {
  Buffer buffer = allocate_uncleared(bytes);
  check(cudaMemsetAsync(buffer.get(), 0, bytes, queue.stream), "clear memory");
  return buffer;
}

Buffer allocate_pinned(size_t bytes) {
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes), "pin host memory");
  return {static_cast<std::byte*>(data), cudaFreeHost};
}

Event::Event(cudaStream_t stream) : stream_(stream) {
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
}

Event::~Event() { cudaEventDestroy(event_); }

void Event::place() { check(cudaEventRecord(event_, stream_), "record an event"); }

void Event::wait() { check(cudaEventSynchronize(event_), "finish its work"); }

void Event::hold_back(cudaStream_t other) const {
  check(cudaStreamWaitEvent(other, event_), "order two streams");
}

}  // namespace stoker::cuda
