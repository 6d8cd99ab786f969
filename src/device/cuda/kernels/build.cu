#include "device/cuda/kernels/build.h"

namespace stoker::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kProbeThreads = 128;
#else
constexpr int kProbeThreads = 32;
#endif

// Never launched. Its attributes tell the host which version of the code the driver has chosen.
__global__ __launch_bounds__(kProbeThreads) void probe() {}

}  // namespace

KernelSupport kernel_support() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  return {status, attributes.ptxVersion >= 90, attributes.maxThreadsPerBlock == 128};
}

}  // namespace stoker::cuda
