#include <vector>

#include <gtest/gtest.h>

#include "device/cuda/cuda.h"

// A build without CUDA must not promise room that the card lacks. This test needs nvcc, but no card.
namespace stoker {
namespace {

class EstimatedCudaSizes : public testing::Test {
 protected:
  void SetUp() override {
    if (&estimated_ == &real_) GTEST_SKIP() << "this build has no CUDA to compare with";
  }

  const DeviceSizes& estimated_ = estimated_cuda_sizes();
  const DeviceSizes& real_ = cuda_sizes();
};

TEST_F(EstimatedCudaSizes, ErrALittleOnTheSafeSideForWorkspaces) {
  const std::vector<WorkLimits> models{
      {.outputs = 3072, .weights = 1'769'472, .vocab_size = 49152, .heads = {{9, 3, 64}}},
      {.outputs = 22016, .weights = 90'177'536, .vocab_size = 32000, .heads = {{32, 32, 128}}},
      {.outputs = 34816,
       .weights = 178'257'920,
       .vocab_size = 248'320,
       .heads = {{24, 4, 256}},
       .recurrence = {{16, 48, 128, 128}}},
      {.outputs = 5120,
       .weights = 10'485'760,
       .vocab_size = 151'936,
       .heads = {{32, 4, 128}, {4, 1, 256}},
       .experts = {128, 8, 2048, 768, 350 * kMiB}}};
  for (WorkLimits limits : models) {
    for (const auto& [tokens, is_batch_invariant] :
         {std::pair{16, false}, {512, false}, {8192, false}, {16, true}, {8192, true}}) {
      limits.tokens = tokens;
      limits.is_batch_invariant = is_batch_invariant;
      limits.logit_rows = tokens / 16;
      const size_t real = real_.workspace_bytes(limits);
      EXPECT_GE(estimated_.workspace_bytes(limits), real) << limits.outputs << ' ' << tokens;
      EXPECT_LE(estimated_.workspace_bytes(limits), real + 8 * kMiB) << limits.outputs << ' ' << tokens;
    }
  }
}

}  // namespace
}  // namespace stoker
