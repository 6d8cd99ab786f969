#pragma once

#include <cuda_runtime.h>

#include "device/cuda/runtime.h"

// A decode step is some three hundred kernels of a few microseconds each. To keep memory busy between them,
// each kernel may start while the ones before it still run, and prepare: fetch weights, plan its work. It
// calls await_earlier_kernels() before it touches anything that another kernel reads or writes.
namespace stoker::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A model's small vectors are long gone from L2 when they are needed again. A kernel asks for them before it
// waits.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The same for many bytes, a multiple of 16, by the copy engine of sm_90 and later.
__device__ inline void prefetch_bytes([[maybe_unused]] const void* address, [[maybe_unused]] int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(count));
#endif
}

// Through a shuffle, so that the compiler knows that all lanes agree.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int uniform_warp_index() { return uniform(threadIdx.x / kWarpSize); }

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
};

template <auto Kernel, typename... Args>
void launch(const Queue& queue, const LaunchShape& shape, const Args&... args) {
  static thread_local cudaStream_t prepared_for = nullptr;
  if (prepared_for != queue.stream) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, Kernel), "load a kernel");
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               queue.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes)),
          "configure a kernel");
    // Kernels can share a multiprocessor only if they split its L1 and shared memory alike.
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "configure a kernel");
    prepared_for = queue.stream;
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{shape.grid,
                                  dim3(shape.threads),
                                  static_cast<size_t>(shape.shared_bytes),
                                  queue.stream,
                                  &overlap,
                                  queue.overlaps_launches ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, Kernel, args...), "launch a kernel");
}

}  // namespace stoker::cuda
