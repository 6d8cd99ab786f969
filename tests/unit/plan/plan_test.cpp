#include "plan/plan.h"

#include <random>
#include <string>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/units.h"
#include "plan/load_guard.h"

namespace stoker {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Machine with_gpu(uint64_t gibibytes) { return {128 * kGiB, {{.free_bytes = gibibytes * kGiB}}}; }
Machine with_ram(uint64_t gibibytes) { return {gibibytes * kGiB}; }

// Like an 8B Llama in BF16. Its full context takes 16 GiB.
Plan plan_on(const Machine& machine, const PlanOptions& options = {}) {
  return make_plan(
      {.context_length = 131072,
       .weight_bytes = 15 * kGiB,
       .page_bytes = 2 * kMiB,
       .working_bytes = [](const Plan& plan) { return 256 * kKiB * plan.max_num_batched_tokens; },
       .host_bytes = [](const Plan&) { return 64 * kMiB; }},
      machine, options);
}

std::string refusal(const Machine& machine, const PlanOptions& options = {}) {
  try {
    throw_if_refused(plan_on(machine, options).report);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(Plan, GivesThePoolWhatIsLeftOfAGpu) {
  const Plan plan = plan_on(with_gpu(80));
  EXPECT_EQ(plan.kv_bytes, (80 - 15 - 1 - 1) * kGiB);
  EXPECT_EQ(plan.max_model_len, 131072);
  EXPECT_EQ(plan.max_num_seqs, 256);
  EXPECT_EQ(plan.max_num_batched_tokens, 4096);
}

TEST(Plan, KeepsToAGpuBudget) {
  EXPECT_EQ(plan_on(with_gpu(80), {.gpu_memory = 20 * kGiB}).report.gpus.at(0).peak_bytes(), 20 * kGiB);
  EXPECT_THAT(refusal(with_gpu(24), {.gpu_memory = 30 * kGiB}), HasSubstr("24.0 GiB free"));
  EXPECT_THAT(refusal(with_gpu(80), {.gpu_memory = 12 * kGiB}), HasSubstr("the budget is 12.0 GiB"));
}

TEST(Plan, CountsUnifiedMemoryAsRam) {
  const Plan plan = plan_on({64 * kGiB, {{.free_bytes = 62 * kGiB, .is_unified = true}}});
  EXPECT_GT(plan.report.ram.peak_bytes(), 50 * kGiB);
  EXPECT_EQ(plan.report.verdict(), Verdict::kOk);
}

TEST(Plan, GivesThePoolAtMostAQuarterOfRam) {
  EXPECT_EQ(plan_on(with_ram(128)).kv_bytes, 32 * kGiB);
  EXPECT_LT(plan_on(with_ram(20)).kv_bytes, kGiB);
  EXPECT_EQ(plan_on(with_ram(48), {.max_model_len = 131072}).kv_bytes, 16 * kGiB);
}

TEST(Plan, WarnsAboveEightyPercentOfRamAndRefusesAboveNinety) {
  EXPECT_EQ(plan_on(with_ram(20)).report.verdict(), Verdict::kOk);
  EXPECT_EQ(plan_on(with_ram(18)).report.verdict(), Verdict::kWarn);
  EXPECT_THAT(refusal(with_ram(16)), AllOf(HasSubstr("16.0 GiB"), HasSubstr("--load-guard off")));
  EXPECT_EQ(plan_on(with_ram(16), {.load_guard = false}).report.verdict(), Verdict::kWarn);
}

TEST(Plan, SaysWhenItShortensTheContext) {
  const Plan plan = plan_on(with_gpu(24));
  EXPECT_EQ(plan.max_model_len, 57344);
  EXPECT_THAT(format_table(plan.report), AllOf(HasSubstr("131,072 tokens would need"), HasSubstr("57,344")));
}

TEST(Plan, FitsDefaultsToGivenSizes) {
  EXPECT_EQ(plan_on(with_ram(128), {.max_num_batched_tokens = 8}).max_num_seqs, 8);
  EXPECT_EQ(plan_on(with_ram(128), {.max_num_batched_tokens = 7}).max_prefill_beside_decodes, 7);
  EXPECT_EQ(plan_on(with_ram(128), {.max_num_seqs = 1000}).max_num_batched_tokens, 1000);
  EXPECT_EQ(plan_on(with_ram(128), {.kv_cache_memory_bytes = 5 * kMiB}).max_model_len, 32);
}

TEST(Plan, RefusesImpossibleSizesWithTheNumbers) {
  const Machine ram = with_ram(128);
  EXPECT_THAT(refusal(with_gpu(24), {.max_model_len = 100000}),
              AllOf(HasSubstr("100000"), HasSubstr("57,344")));
  EXPECT_THAT(refusal(ram, {.max_model_len = 200000}), AllOf(HasSubstr("200,000"), HasSubstr("131,072")));
  EXPECT_THAT(refusal(with_gpu(24), {.kv_cache_memory_bytes = 8 * kGiB}), HasSubstr(format_size(7 * kGiB)));
  EXPECT_THAT(refusal(ram, {.kv_cache_memory_bytes = 8}), HasSubstr("one page"));
  EXPECT_THAT(refusal(ram, {.max_model_len = 33, .kv_cache_memory_bytes = 4 * kMiB}), HasSubstr("32 tokens"));
  EXPECT_THAT(refusal(ram, {.max_num_seqs = 9, .max_num_batched_tokens = 8}), HasSubstr("9 sequences"));
  EXPECT_THAT(refusal(ram, {.max_num_seqs = 0}), HasSubstr("--max-num-seqs is 0"));
  EXPECT_THAT(refusal(ram, {.max_model_len = -1}), HasSubstr("--max-model-len is -1"));
  EXPECT_THAT(refusal(with_gpu(8)), HasSubstr("does not fit"));
}

TEST(Plan, NeverChangesAGivenSizeAndAcceptsTheOneItSuggests) {
  std::mt19937 random(1);
  const auto draw = [&](int least, int most) { return std::uniform_int_distribution(least, most)(random); };
  for (int round = 0; round < 500; ++round) {
    const Machine machine = draw(0, 1) == 0 ? with_gpu(draw(8, 80)) : with_ram(draw(8, 80));
    PlanOptions options{draw(2, 131072), draw(1, 256), draw(256, 8192)};
    const Plan plan = plan_on(machine, options);
    ASSERT_EQ(plan.max_model_len, options.max_model_len);
    ASSERT_EQ(plan.max_num_seqs, options.max_num_seqs);
    ASSERT_EQ(plan.max_num_batched_tokens, options.max_num_batched_tokens);
    ASSERT_GE(plan.report.kv_tokens, plan.max_model_len);
    ASSERT_TRUE(plan.report.verdict() == Verdict::kRefuse || plan.report.fits_gpus());
    if (plan.report.max_kv_bytes == 0) continue;

    options.max_model_len.reset();
    options.kv_cache_memory_bytes = plan.report.max_kv_bytes;
    const Plan largest = plan_on(machine, options);
    ASSERT_EQ(largest.kv_bytes, plan.report.max_kv_bytes);
    ASSERT_EQ(largest.report.verdict(), Verdict::kOk);
  }
}

}  // namespace
}  // namespace stoker
