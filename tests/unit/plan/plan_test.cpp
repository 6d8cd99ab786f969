#include "plan/plan.h"

#include <string>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/error.h"
#include "base/units.h"

namespace stoker {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;

constexpr DeviceMemory kLargeGpu{.is_gpu = true, .bytes = 80 * kGiB};
constexpr DeviceMemory kSmallGpu{.is_gpu = true, .bytes = 24 * kGiB};
constexpr DeviceMemory kRam{.is_gpu = false, .bytes = 128 * kGiB};

// Like an 8B Llama in BF16. Its full context takes 16 GiB.
Plan plan_on(const DeviceMemory& memory, const PlanOptions& options = {}) {
  const auto working_bytes = [](const Plan& plan) { return 256 * kKiB * plan.max_num_batched_tokens; };
  return make_plan({131072, 15 * kGiB, 2 * kMiB, working_bytes}, memory, options);
}

std::string refusal(const DeviceMemory& memory, const PlanOptions& options = {}) {
  try {
    plan_on(memory, options);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(Plan, GivesThePoolWhatIsLeftOfAGpu) {
  const Plan plan = plan_on(kLargeGpu);
  EXPECT_EQ(plan.kv_bytes, (80 - 15 - 1 - 1) * kGiB);
  EXPECT_EQ(plan.max_model_len, 131072);
  EXPECT_EQ(plan.max_num_seqs, 256);
  EXPECT_EQ(plan.max_num_batched_tokens, 4096);
}

TEST(Plan, GivesThePoolAtMostAQuarterOfRam) {
  EXPECT_EQ(plan_on(kRam).kv_bytes, 32 * kGiB);
  EXPECT_LT(plan_on({.bytes = 18 * kGiB}).kv_bytes, 2 * kGiB);
}

TEST(Plan, SaysWhenItShortensTheContext) {
  const Plan plan = plan_on(kSmallGpu);
  EXPECT_EQ(plan.max_model_len, 57344);
  EXPECT_THAT(plan.notes, Contains(AllOf(HasSubstr("131,072"), HasSubstr("57,344"))));
}

TEST(Plan, KeepsGivenSizes) {
  const Plan plan = plan_on(kRam, {1000, 3, 7, 64 * kGiB});
  EXPECT_EQ(plan.max_model_len, 1000);
  EXPECT_EQ(plan.max_num_seqs, 3);
  EXPECT_EQ(plan.max_num_batched_tokens, 7);
  EXPECT_EQ(plan.max_prefill_beside_decodes, 7);
  EXPECT_EQ(plan.kv_bytes, 64 * kGiB);
}

TEST(Plan, FitsDefaultsToGivenSizes) {
  EXPECT_EQ(plan_on(kRam, {.max_num_batched_tokens = 8}).max_num_seqs, 8);
  EXPECT_EQ(plan_on(kRam, {.max_num_seqs = 1000}).max_num_batched_tokens, 1000);
  EXPECT_EQ(plan_on(kRam, {.kv_cache_memory_bytes = 5 * kMiB}).max_model_len, 32);
}

TEST(Plan, RefusesImpossibleSizesWithTheNumbers) {
  EXPECT_THAT(refusal(kSmallGpu, {.max_model_len = 100000}), AllOf(HasSubstr("100000"), HasSubstr("57,344")));
  EXPECT_THAT(refusal(kRam, {.max_model_len = 200000}), AllOf(HasSubstr("200,000"), HasSubstr("131,072")));
  EXPECT_THAT(refusal(kSmallGpu, {.kv_cache_memory_bytes = 8 * kGiB}), HasSubstr(format_size(7 * kGiB)));
  EXPECT_THAT(refusal(kRam, {.kv_cache_memory_bytes = 8}), HasSubstr("one page"));
  EXPECT_THAT(refusal(kRam, {.max_num_seqs = 9, .max_num_batched_tokens = 8}), HasSubstr("9 sequences"));
  EXPECT_THAT(refusal(kRam, {.max_num_seqs = 0}), HasSubstr("--max-num-seqs is 0"));
  EXPECT_THAT(refusal(kRam, {.max_model_len = -1}), HasSubstr("--max-model-len is -1"));
  EXPECT_THAT(refusal({.is_gpu = true, .bytes = 8 * kGiB}), HasSubstr("does not fit"));
}

}  // namespace
}  // namespace stoker
