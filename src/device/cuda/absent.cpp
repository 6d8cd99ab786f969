#include "base/error.h"
#include "device/cuda/cuda.h"

// Takes the place of the CUDA device in a build without nvcc.
namespace stoker {
namespace {

class EstimatedCardSizes final : public DeviceSizes {
 public:
  DType activation_type() const override { return DType::kBF16; }

  size_t matrix_bytes(MatrixParts parts) const override {
    size_t bytes = 0;
    for (const StoredTensor* part : parts) bytes += part->bytes.size();
    return bytes;
  }

  // One unpacked matrix, its product, the logits twice, and room for attention and cuBLASLt.
  size_t workspace_bytes(const WorkLimits& limits) const override {
    return stored_bytes(DType::kBF16, limits.weights + int64_t{limits.tokens} * limits.outputs) +
           2 * sizeof(float) * limits.logit_rows * limits.vocab_size + 64 * kMiB;
  }
};

}  // namespace

std::optional<std::string> why_no_cuda() {
  return "this build has no CUDA support. Install the CUDA toolkit and run `make clean build`";
}

std::unique_ptr<Device> make_cuda_device(int /*ordinal*/) { fail("cannot use a GPU: {}.", *why_no_cuda()); }

const DeviceSizes& cuda_sizes() {
  static const EstimatedCardSizes sizes;
  return sizes;
}

}  // namespace stoker
