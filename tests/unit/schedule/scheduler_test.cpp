#include "schedule/scheduler.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include <gtest/gtest.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "schedule/pipeline.h"
#include "schedule/replies.h"
#include "schedule/simulated_executor.h"

namespace stoker::simulation {
namespace {

constexpr StepLimits kRoomy{.tokens = 64,
                            .sequences = 8,
                            .draws = 16,
                            .histories = 2,
                            .sequence_length = 2048,
                            .pages = 2048,
                            .vocab_size = kVocabSize};

GenerationRequest random_prompt(unsigned seed, int length, int max_tokens) {
  std::minstd_rand random(seed + 1);
  GenerationRequest request{.max_tokens = max_tokens};
  for (int i = 0; i < length; ++i) request.prompt.push_back(static_cast<TokenId>(random() / 7 % kVocabSize));
  return request;
}

// The reply by the model's definition, with no scheduler.
Reply expected_reply(const GenerationRequest& request, int context) {
  Reply reply{.finish = FinishReason::kLength};
  std::vector<TokenId> tokens = request.prompt;
  for (size_t i = 1; request.prompt_logprobs && i < tokens.size(); ++i) {
    reply.add(choose(logits_after(std::span(tokens).first(i)), 0, {}));
  }
  AlternatingParity constraint;
  while (std::ssize(reply.tokens) < request.max_tokens && std::ssize(tokens) < context) {
    Draw draw{.params = request.sampling, .position = static_cast<int>(tokens.size()), .forced = -1};
    if (request.constraint) draw.mask = constraint.allowed();
    const ScoredToken chosen = choose(logits_after(tokens), hash_of(tokens), draw);
    constraint.accept(chosen.token);
    tokens.push_back(chosen.token);
    reply.tokens.push_back(chosen.token);
    reply.add(chosen);
    if (std::ranges::count(request.stop_tokens, chosen.token) > 0) {
      reply.finish = FinishReason::kStopToken;
      break;
    }
  }
  return reply;
}

// A scheduler with a simulated executor, whose accounts are checked after every step.
class Rig {
 public:
  Rig(const StepLimits& limits, bool asynchronous, int max_prefill_beside_decodes = 1 << 20)
      : executor(limits, asynchronous),
        scheduler(limits, max_prefill_beside_decodes),
        pipeline_(scheduler, executor, [this] { take_events(); }) {}

  RequestId add(const GenerationRequest& request) {
    const RequestId id = sequences_.size();
    expected.push_back(expected_reply(request, executor.limits().sequence_length));
    replies.emplace_back();
    scheduler.add(sequences_.emplace_back(std::make_shared<Sequence>(id, request, executor.limits())));
    return id;
  }

  void advance(int steps = 1) {
    for (int i = 0; i < steps; ++i) {
      pipeline_.advance();
      check_accounts();
    }
  }

  void finish() {
    int steps = 0;
    do {
      ASSERT_LT(++steps, 20000) << "no progress";
      advance();
    } while (pipeline_.is_busy());
    EXPECT_EQ(scheduler.cache().available_pages(), executor.limits().pages);
    for (size_t i = 0; i < replies.size(); ++i) {
      Reply wanted = expected[i];
      if (replies[i].finish == FinishReason::kCancelled || replies[i].finish == FinishReason::kError) {
        wanted.tokens.resize(replies[i].tokens.size());
        wanted.scores.resize(replies[i].scores.size());
        wanted.finish = replies[i].finish;
      }
      expect_same_output(replies[i], wanted);
    }
  }

  int computed_rows() const { return std::reduce(executor.step_rows.begin(), executor.step_rows.end()); }

  SimulatedExecutor executor;
  Scheduler scheduler;
  std::vector<Reply> replies;
  std::vector<Reply> expected;
  std::vector<RequestId> finish_order;

 private:
  void take_events() {
    for (const auto& [id, event] : scheduler.take_events()) {
      replies[id].add(event);
      if (event.finish) finish_order.push_back(id);
    }
  }

  void check_accounts() const {
    std::map<PageId, int> holders;
    std::set<int> slots;
    int reserved = 0;
    for (const auto& sequence : sequences_) {
      const SequenceState& state = sequence->state;
      reserved += state.reserved_pages;
      for (const PageId page : state.pages) ++holders[page];
      ASSERT_EQ(state.pages.size(), divide_up(state.computed, kPageTokens));
      ASSERT_TRUE(sequence->slot >= 0 ? slots.insert(sequence->slot).second && !sequence->finished
                                      : state.pages.empty() && state.reserved_pages == 0);
    }
    const StateCache& cache = scheduler.cache();
    for (const auto& [page, count] : holders) ASSERT_EQ(cache.pool().holders(page), count);
    ASSERT_EQ(scheduler.statistics().used_pages, holders.size());
    ASSERT_EQ(scheduler.statistics().running, slots.size());
    ASSERT_EQ(cache.available_pages(), executor.limits().pages - std::ssize(holders) - reserved);
    ASSERT_GE(cache.available_pages(), 0);
  }

  Pipeline pipeline_;
  std::vector<std::shared_ptr<Sequence>> sequences_;
};

// The parameter says whether two steps are in flight.
using SchedulerTest = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(Depths, SchedulerTest, testing::Bool());

class RandomTraffic {
 public:
  explicit RandomTraffic(unsigned seed) : random_(seed) {}

  int between(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }
  bool one_in(int count) { return between(1, count) == 1; }

  StepLimits limits() {
    const int sequences = between(1, 6);
    const int length = between(40, 120);
    return {.tokens = sequences + between(0, 60),
            .sequences = sequences,
            .draws = sequences + between(0, 8),
            .histories = between(1, 2),
            .sequence_length = length,
            .pages = divide_up(length, kPageTokens) + between(0, 8),
            .vocab_size = kVocabSize};
  }

  GenerationRequest request(int context) {
    GenerationRequest request = random_prompt(between(0, 2), between(1, context - 1), between(0, 60));
    if (one_in(2)) request.prompt[between(0, static_cast<int>(request.prompt.size()) - 1)] = 0;
    if (one_in(2)) request.sampling.seed = random_();
    if (one_in(3)) request.sampling.presence_penalty = 1;
    if (one_in(3)) request.stop_tokens = {between(0, kVocabSize - 1), between(0, kVocabSize - 1)};
    if (one_in(5)) request.constraint = std::make_shared<AlternatingParity>();
    if (one_in(6)) request.prompt_logprobs = 0;
    if (one_in(6)) request.cache_salt = "tenant";
    return request;
  }

 private:
  std::mt19937 random_;
};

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
      if (traffic.one_in(3)) rig.scheduler.abort(traffic.between(0, i), FinishReason::kCancelled);
    }
    rig.finish();
    preemptions += rig.scheduler.statistics().preemptions;
    hits += rig.scheduler.statistics().prefix_hits;
  }
  EXPECT_GT(preemptions, 30);
  EXPECT_GT(hits, 3000);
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
  for (const RequestId id : {1, 0}) rig.scheduler.abort(id, FinishReason::kCancelled);
  EXPECT_EQ(rig.scheduler.cache().available_pages(), limits.pages);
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
  for (int i = 0; i < 2 * Scheduler::kMostOvertakes; ++i) rig.add(random_prompt(0, 40, 1));
  rig.finish();
  EXPECT_EQ(rig.finish_order[1 + Scheduler::kMostOvertakes], cold);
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
