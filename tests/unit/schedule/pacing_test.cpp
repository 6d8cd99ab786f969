#include <random>

#include <gtest/gtest.h>

#include "schedule/rig.h"

namespace stoker::simulation {
namespace {

// The parameter says whether two steps are in flight.
using PacingTest = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(Depths, PacingTest, testing::Bool());

constexpr int kLongPrompt = 16000;
constexpr StepLimits kLongSteps{.tokens = 4096,
                                .sequences = 4,
                                .samples = 4,
                                .histories = 1,
                                .sequence_length = 16384,
                                .pages = 2200,
                                .vocab_size = kVocabSize};

// In seconds. A step costs the reading of the weights, and its prompt tokens with their attention.
struct Machine {
  double weights;
  double token;
  double token_by_context;

  Seconds operator()(const Step& step) const {
    double seconds = weights;
    for (const Chunk& chunk : step.chunks) {
      const double context = chunk.start + chunk.rows() / 2.0;
      if (chunk.rows() > 1) seconds += chunk.rows() * (token + token_by_context * context);
    }
    return Seconds(seconds);
  }
};

constexpr Machine kGpu{.weights = 0.0077, .token = 90e-6, .token_by_context = 1e-9};
constexpr Machine kCpu{.weights = 0.25, .token = 0.008, .token_by_context = 1e-7};
constexpr Machine kTinyModel{.weights = 50e-6, .token = 5e-6, .token_by_context = 4e-9};

struct Reading {
  Seconds took{};
  Seconds longest_gap{};
};

// Reads a long prompt, beside a stream or alone.
Reading read_long_prompt(const Machine& machine, bool is_asynchronous, bool has_stream) {
  Rig rig(kLongSteps, is_asynchronous);
  rig.executor.step_time = machine;
  const RequestId stream = rig.add(random_prompt(0, 8, has_stream ? 400 : 4));
  rig.advance(10);
  const RequestId prompt = rig.add(random_prompt(1, kLongPrompt, 1));

  Reading reading;
  const auto start = rig.executor.now;
  auto last_token = start;
  while (!rig.replies[prompt].finish) {
    const size_t tokens = rig.replies[stream].tokens.size();
    rig.advance();
    if (rig.replies[stream].tokens.size() == tokens) continue;
    reading.longest_gap = std::max<Seconds>(reading.longest_gap, rig.executor.now - last_token);
    last_token = rig.executor.now;
  }
  reading.took = rig.executor.now - start;
  EXPECT_EQ(rig.replies[stream].finish.has_value(), !has_stream);
  return reading;
}

TEST_P(PacingTest, AStreamGoesOnBesideALongPromptWhichLosesAFifthAtMost) {
  for (const auto& [machine, gap] : {std::pair(kGpu, 0.08), {kCpu, 2.4}, {kTinyModel, 0.015}}) {
    const Reading beside = read_long_prompt(machine, GetParam(), true);
    EXPECT_LT(beside.longest_gap.count(), gap);
    EXPECT_LT(beside.took / read_long_prompt(machine, GetParam(), false).took, 1.25);
  }
}

TEST_P(PacingTest, WithoutAStreamStepsAreFull) {
  Rig rig(kLongSteps, GetParam());
  rig.executor.step_time = kGpu;
  rig.add(random_prompt(0, 3 * kLongSteps.tokens, 1));
  rig.finish();
  EXPECT_EQ(rig.executor.step_rows, std::vector(3, kLongSteps.tokens));
}

TEST_P(PacingTest, AShortPromptIsNotPutIntoAFullStepOfALongOne) {
  Rig rig(kLongSteps, GetParam());
  rig.executor.step_time = kGpu;
  rig.add(random_prompt(0, kLongPrompt, 1));
  rig.advance(2);
  const RequestId short_prompt = rig.add(random_prompt(1, 50, 1));
  rig.advance(3);
  EXPECT_TRUE(rig.replies[short_prompt].finish);
  EXPECT_LT(rig.executor.step_rows[2], 1024);
}

TEST_P(PacingTest, AShortPromptDoesNotWaitForTheLastStepOfALongOne) {
  Rig rig(kLongSteps, GetParam());
  rig.executor.step_time = kGpu;
  rig.add(random_prompt(0, 3 * kLongSteps.tokens - 100, 1));
  rig.advance(2);
  rig.add(random_prompt(1, 50, 1));
  rig.advance(3);
  EXPECT_LT(rig.executor.step_rows[2], 1024);
}

TEST(StepPacer, WhereOnlyFullStepsAreEfficientStreamsGetStepsOfTheirOwn) {
  StepPacer pacer({.least = 4096, .most = 4096});
  pacer.note({.decode_rows = 1}, Seconds(0.005));
  pacer.note({.decode_rows = 1, .prompt_rows = 4096}, Seconds(0.36));
  EXPECT_EQ(pacer.prompt_share(1, 0), 4096);
  int turns = 0;
  while (pacer.take_decode_only_turn(4096)) ++turns;
  EXPECT_EQ(turns, 4);
}

TEST(StepPacer, OneSlowStepDoesNotLengthenTheGapAndALongerContextShortensTheShare) {
  StepPacer pacer({.most = 4096});
  pacer.note({.decode_rows = 1}, Seconds(0.008));
  pacer.note({.prompt_rows = 4096}, Seconds(0.4));
  pacer.note({.decode_rows = 1}, Seconds(0.5));
  EXPECT_EQ(pacer.prompt_share(1, 0), 512 - 1);
  EXPECT_LT(pacer.prompt_share(1, 100'000), 320);
  EXPECT_NEAR(pacer.expected_time({.prompt_rows = 2048}).count(), 0.204, 1e-6);
}

TEST(StepPacer, NoHistoryOfCrowdsAndShortPromptsMakesALaterStreamFreeze) {
  const auto time_of = [](const StepLoad& load) {
    return Seconds(0.007 + 120e-6 * load.decode_rows + 90e-6 * load.prompt_rows);
  };
  std::mt19937 random(1);
  for (int history = 0; history < 200; ++history) {
    StepPacer pacer({.most = 4096});
    const auto run = [&](const StepLoad& load) { pacer.note(load, time_of(load)); };
    for (int step = 0; step < 12; ++step) {
      const int users = 1 << random() % 9;
      run({.decode_rows = users, .prompt_rows = random() % 2 ? 0 : 16 << random() % 9});
    }
    run({.decode_rows = 1});
    const StepLoad next{.decode_rows = 1, .prompt_rows = pacer.prompt_share(1, 0)};
    EXPECT_LT(time_of(next).count(), 0.08) << history;
  }
}

}  // namespace
}  // namespace stoker::simulation
