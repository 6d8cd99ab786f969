#include "base/error.h"
#include "device/cuda/cuda.h"

// Takes the place of the CUDA device in a build without nvcc.
namespace stoker {

std::optional<std::string> why_no_cuda() {
  return "this build has no CUDA support. Install the CUDA toolkit and run `make clean build`";
}

std::unique_ptr<Device> make_cuda_device(int /*ordinal*/) { fail("cannot use a GPU: {}.", *why_no_cuda()); }

const DeviceSizes& cuda_sizes() { fail("cannot plan for a GPU: {}.", *why_no_cuda()); }

}  // namespace stoker
