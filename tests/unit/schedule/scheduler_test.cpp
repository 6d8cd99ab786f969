#include "schedule/scheduler.h"

#include <gtest/gtest.h>

#include "base/error.h"
#include "schedule/rig.h"

namespace stoker::simulation {
namespace {

// The parameter says whether two steps are in flight.
using SchedulerTest = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(Depths, SchedulerTest, testing::Bool());

TEST_P(SchedulerTest, RandomTrafficOnTinyPoolsGivesEveryoneTheOutputOfALoneRun) {
  uint64_t preemptions = 0;
  uint64_t hits = 0;
  for (unsigned seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomTraffic traffic(seed);
    const StepLimits limits = traffic.limits();
    Rig rig(limits, GetParam(), traffic.between(1, 60));
    for (int i = 0; i < 20; ++i) {
      rig.add(traffic.request(limits.sequence_length));
      rig.advance(traffic.one_in(2) ? 0 : traffic.between(1, 20));
      if (traffic.one_in(3)) rig.cancel(traffic.between(0, i));
    }
    rig.finish();
    preemptions += rig.scheduler.statistics().preemptions;
    hits += rig.scheduler.statistics().prefix_hits;
  }
  EXPECT_GT(preemptions, 30);
  EXPECT_GT(hits, 3000);
}

// A disk that delivers only when it is told to.
struct HeldPrefetcher final : Prefetcher {
  std::shared_ptr<const Fetch> start(std::span<const TokenId> /*tokens*/, IndexRange positions,
                                     uint64_t /*owner*/) override {
    asked.push_back(positions);
    fetches.push_back(std::make_shared<Fetch>());
    fetches.back()->unfinished = is_holding ? 1 : 0;
    return fetches.back();
  }

  bool is_holding = false;
  std::vector<IndexRange> asked;
  std::vector<std::shared_ptr<Fetch>> fetches;
};

TEST_P(SchedulerTest, APromptWaitsForItsPrefetchAloneAndFetchesNothingThatIsCached) {
  HeldPrefetcher disk;
  Rig rig(kRoomy, GetParam());
  rig.scheduler.set_prefetcher(&disk);
  rig.run_alone(random_prompt(1, 160, 1));
  const RequestId decoding = rig.add(random_prompt(0, 10, 30));
  rig.advance(2);
  disk = {};
  disk.is_holding = true;
  const RequestId waiting = rig.add(random_prompt(1, 500, 5));
  rig.advance(40);
  EXPECT_EQ(rig.replies[decoding].tokens.size(), 30);
  EXPECT_TRUE(rig.replies[waiting].tokens.empty());
  EXPECT_EQ(disk.asked,
            (std::vector<IndexRange>{{160, kRoomy.tokens}, {160 + kRoomy.tokens, kRoomy.tokens}}));

  disk.is_holding = false;
  for (const auto& fetch : disk.fetches) fetch->unfinished = 0;
  rig.finish();
  EXPECT_EQ(disk.asked.back().end(), 500);
}

TEST_P(SchedulerTest, TenRequestsTakeTheStepsOfOne) {
  StepLimits limits = kRoomy;
  limits.sequences = 10;
  Rig rig(limits, GetParam());
  for (int i = 0; i < 10; ++i) rig.add(random_prompt(i, 6, 30));
  rig.finish();
  const EngineStatistics statistics = rig.scheduler.statistics();
  EXPECT_EQ(statistics.steps, 30);
  EXPECT_EQ(statistics.prompt_tokens, 60);
  EXPECT_EQ(statistics.generated_tokens, 300);
}

TEST_P(SchedulerTest, RequestsThatArriveTogetherComputeTheirPrefixOnce) {
  Rig rig(kRoomy, GetParam());
  for (int i = 0; i < 8; ++i) rig.add(random_prompt(0, 20 * kPageTokens + 3, 1));
  rig.finish();
  EXPECT_EQ(rig.computed_rows(), 20 * kPageTokens + 8 * 3);
  EXPECT_EQ(rig.replies[0].cached_tokens, 0);
  EXPECT_EQ(rig.replies[7].cached_tokens, 20 * kPageTokens);
}

TEST_P(SchedulerTest, TheNextTurnFindsPromptAndReplyUnlessItsSaltDiffers) {
  Rig rig(kRoomy, GetParam());
  GenerationRequest request = random_prompt(0, 20, 30);
  rig.add(request);
  rig.finish();
  request.prompt.insert(request.prompt.end(), rig.replies[0].tokens.begin(), rig.replies[0].tokens.end());
  rig.add(request);
  request.cache_salt = "tenant";
  rig.add(request);
  rig.finish();
  EXPECT_EQ(rig.replies[1].cached_tokens, 48);
  EXPECT_EQ(rig.replies[2].cached_tokens, 0);
  EXPECT_EQ(rig.scheduler.statistics().prefix_queries, 120);
  EXPECT_EQ(rig.scheduler.statistics().prefix_hits, 48);
}

TEST_P(SchedulerTest, ALongPromptHoldsUpNeitherDecodesNorShortPrompts) {
  Rig rig(kRoomy, GetParam(), 32);
  const RequestId decoding = rig.add(random_prompt(0, 5, 100));
  rig.advance(3);
  const size_t before = rig.replies[decoding].tokens.size();
  const RequestId long_prompt = rig.add(random_prompt(1, 2000, 1));
  const RequestId short_prompt = rig.add(random_prompt(2, 16, 1));
  rig.advance(2);
  EXPECT_EQ(rig.replies[decoding].tokens.size(), before + 2);
  EXPECT_TRUE(rig.replies[short_prompt].finish);
  EXPECT_FALSE(rig.replies[long_prompt].finish);
  EXPECT_EQ(rig.executor.step_rows.back(), 1 + 32);
  rig.finish();
}

TEST_P(SchedulerTest, ShortPromptsCannotStarveALongOne) {
  Rig rig(kRoomy, GetParam());
  const RequestId long_prompt = rig.add(random_prompt(0, 320, 1));
  for (int i = 1; i <= 40; ++i) rig.add(random_prompt(i, 30, 1));
  rig.advance(320 / (kRoomy.tokens / 2) + 1);
  EXPECT_TRUE(rig.replies[long_prompt].finish);
  rig.finish();
}

TEST_P(SchedulerTest, TwoChatsThatOutgrowThePoolBothFinish) {
  StepLimits limits = kRoomy;
  limits.sequence_length = 160;
  limits.pages = 10;
  Rig rig(limits, GetParam());
  rig.add(random_prompt(0, 20, 130));
  rig.add(random_prompt(1, 20, 130));
  rig.finish();
  EXPECT_EQ(rig.scheduler.statistics().preemptions, 1);
  EXPECT_EQ(rig.replies[1].tokens.size(), 130);
  EXPECT_EQ(rig.replies[1].cached_tokens, 0);
}

TEST_P(SchedulerTest, CancellingFreesAtOnceWhetherQueuedOrInPrefill) {
  StepLimits limits = kRoomy;
  limits.sequences = 1;
  Rig rig(limits, GetParam());
  for (int i = 0; i < 2; ++i) rig.add(random_prompt(i, 1000, 5));
  rig.advance(2);
  for (const RequestId id : {1, 0}) rig.cancel(id);
  EXPECT_EQ(rig.scheduler.cache().paged_group(EntryKind::kPage)->available_pages(), limits.pages);
  rig.finish();
  EXPECT_EQ(rig.computed_rows(), 2 * limits.tokens);
}

TEST_P(SchedulerTest, CachedPrefixesGoFirstButOnlySoOften) {
  StepLimits limits = kRoomy;
  limits.sequences = 1;
  Rig rig(limits, GetParam());
  rig.add(random_prompt(0, 40, 1));
  rig.finish();
  const RequestId cold = rig.add(random_prompt(1, 40, 1));
  for (int i = 0; i < 2 * FairQueue::kMostOvertakes; ++i) rig.add(random_prompt(0, 40, 1));
  rig.finish();
  EXPECT_EQ(rig.finish_order[1 + FairQueue::kMostOvertakes], cold);
}

struct FailingMask : AlternatingParity {
  std::span<const uint32_t> allowed() override { fail("no mask"); }
};

struct FailingAccept : AlternatingParity {
  void accept(TokenId /*token*/) override { fail("no way on"); }
};

TEST_P(SchedulerTest, AFailingConstraintEndsOnlyItsRequest) {
  Rig rig(kRoomy, GetParam());
  GenerationRequest request = random_prompt(0, 10, 10);
  request.constraint = std::make_shared<FailingMask>();
  rig.add(request);
  request.constraint = std::make_shared<FailingAccept>();
  rig.add(request);
  rig.add(random_prompt(0, 10, 10));
  rig.finish();
  EXPECT_EQ(rig.replies[0].error, "no mask");
  EXPECT_EQ(rig.replies[1].error, "no way on");
  EXPECT_EQ(rig.replies[2].tokens.size(), 10);
}

TEST(Sequence, RefusesWhatTheDeviceCouldNotRun) {
  const auto check = [](const GenerationRequest& request) { return Sequence(0, request, kRoomy).end; };
  EXPECT_THROW(check({}), Error);
  EXPECT_THROW(check({.prompt = {-1}}), Error);
  EXPECT_THROW(check({.prompt = {kVocabSize}}), Error);
  EXPECT_THROW(check({.prompt = {0}, .biases = {{kVocabSize, 1}}}), Error);
  EXPECT_THROW(check({.prompt = {0}, .biases = std::vector<LogitBias>(kMaxLogitBiases + 1)}), Error);
  EXPECT_THROW(check({.prompt = {0}, .max_tokens = -1}), Error);
  EXPECT_THROW(check({.prompt = {0}, .logprobs = kMaxTopLogprobs + 1}), Error);
  EXPECT_THROW(check(random_prompt(0, kRoomy.sequence_length, 1)), Error);
  EXPECT_EQ(check(random_prompt(0, kRoomy.sequence_length, 0)), kRoomy.sequence_length);
}

}  // namespace
}  // namespace stoker::simulation
