#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <ranges>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "device/cuda/cuda.h"
#include "engine/deferred_device.h"
#include "engine/random_model.h"
#include "runner/device_executor.h"

// What a step can ask of the blocks beyond ids in and tokens out, on the real executor.
namespace stoker {
namespace {

using Hidden = std::vector<float>;

enum class Processor { kCpu, kDeferred, kCuda };
constexpr std::array kProcessorNames{"cpu", "deferred", "cuda"};

// Adds each residual stream to the other, in turn, so that losing either shows.
struct MixStreams {
  static void declare(Declarations& /*declarations*/) {}

  static void run(Device& device, const Batch& /*batch*/, Streams& streams) {
    streams.add_output(device, 1);
    device.copy_rows({.from = sums_of(streams.residual(1)), .to = streams.residual(0), .adds = true});
  }
};

class Blocks : public testing::TestWithParam<Processor> {
 protected:
  static constexpr int kLength = 200;
  static constexpr int kGuesses = 5;
  static constexpr StepLimits kLimits{.tokens = kLength,
                                      .sequences = 2,
                                      .samples = 8,
                                      .sequence_length = 256,
                                      .pages = 32,
                                      .vocab_size = RandomModel::kVocabSize,
                                      .states = 8,
                                      .tentative = kGuesses,
                                      .drafting = 2};

  void SetUp() override {
    if (const auto reason = why_no_cuda(); reason && GetParam() == Processor::kCuda) GTEST_SKIP() << *reason;
    for (TokenId& token : text_) token = any_token();
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  TokenId any_token() { return static_cast<TokenId>(random_() % RandomModel::kVocabSize); }

  std::unique_ptr<DeviceExecutor> load(const ModelSpec& spec, const StepLimits& limits = kLimits,
                                       std::vector<Shard> shards = {}) {
    if (shards.empty()) shards = {whole_model(spec)};
    std::vector<Assignment> assignments;
    assignments.reserve(shards.size());
    for (const Shard& shard : shards) {
      assignments.push_back({GetParam() == Processor::kCpu    ? make_cpu_device(2)
                             : GetParam() == Processor::kCuda ? make_cuda_device()
                                                              : std::make_unique<DeferredDevice>(probe_),
                             shard});
    }
    return std::make_unique<DeviceExecutor>(spec, std::move(assignments), limits, RunnerOptions{});
  }

  // Part of the text, in slot 0 and state 0, for the hidden states of all its rows.
  Chunk chunk_of(int start, int rows) const {
    return {.tokens = std::span(text_).subspan(start, rows),
            .start = start,
            .pages = std::span(pages_).first(divide_up(start + rows, kPageTokens)),
            .samples = rows,
            .want = Want::kHiddenRows,
            .from_state = start == 0 ? kNoState : 0,
            .to_state = 0};
  }

  static StepResult run(Executor& executor, const Step& step, std::span<const SampleRequest> samples = {}) {
    executor.run_layers(step);
    executor.sample(samples);
    return executor.collect();
  }

  static Hidden hidden_of(Executor& executor, const Chunk& chunk) {
    return run(executor, {{chunk}}).hidden.at(0);
  }

  // To the bit on the CPU. A GPU rounds differently in each kernel, and may then choose another expert.
  testing::AssertionResult agree(std::span<const float> actual, std::span<const float> expected) const {
    if (actual.size() != expected.size()) return testing::AssertionFailure() << actual.size() << " numbers";
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
      error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
      size += expected[i] * expected[i];
    }
    if (size > 0 && error <= (GetParam() == Processor::kCuda ? 2e-3 * size : 0))
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "squared error " << error << " of " << size;
  }

  std::span<const float> rows_of(const Hidden& hidden, int first, int count) const {
    const size_t width = hybrid_.spec().width;
    return std::span(hidden).subspan(first * width, count * width);
  }

  RandomModel hybrid_{0, 4, true};
  RandomModel dense_{0, 3};
  DeviceProbe probe_;
  std::mt19937 random_{5};
  std::array<TokenId, kLength> text_{};
  std::array<PageId, kLimits.pages> pages_{};
};

INSTANTIATE_TEST_SUITE_P(, Blocks, testing::Values(Processor::kCpu, Processor::kDeferred, Processor::kCuda),
                         [](const auto& test) { return kProcessorNames[test.index]; });

TEST_P(Blocks, GuessesThatAreRolledBackLeaveNoTrace) {
  const Hidden expected = hidden_of(*load(hybrid_.spec()), chunk_of(0, kLength));
  const auto executor = load(hybrid_.spec());
  hidden_of(*executor, chunk_of(0, 10));
  int snapshots = 0;
  for (int start = 10, folded = 0; start + kGuesses < kLength - kPageTokens;) {
    const int guesses = static_cast<int>(random_() % (kGuesses + 1));
    const int accepted = 1 + static_cast<int>(random_() % (guesses + 1));
    Chunk chunk = chunk_of(start, 1 + guesses);
    std::vector<TokenId> tokens(chunk.tokens.begin(), chunk.tokens.end());
    std::generate(tokens.begin() + accepted, tokens.end(), [&] { return any_token(); });
    chunk.tokens = tokens;
    chunk.tentative = guesses;
    chunk.folded = folded;

    // A page that ends among the rows that enter the state gets a snapshot.
    const std::array snapshot{Snapshot{round_up(start - folded + 1, kPageTokens), 1}};
    const bool takes_snapshot = snapshot[0].length < (guesses > 0 ? start : start + 1);
    if (takes_snapshot) chunk.snapshots = snapshot;
    ASSERT_TRUE(agree(rows_of(hidden_of(*executor, chunk), 0, accepted), rows_of(expected, start, accepted)))
        << "at " << start;
    if (takes_snapshot) {
      Chunk resumed = chunk_of(snapshot[0].length, 1);
      resumed.slot = 1;
      resumed.from_state = 1;
      resumed.to_state = 2;
      ASSERT_TRUE(agree(hidden_of(*executor, resumed), rows_of(expected, resumed.start, 1))) << resumed.start;
      ++snapshots;
    }
    start += accepted;
    folded = guesses > 0 ? accepted : 0;
  }
  EXPECT_GT(snapshots, 3);
}

// The head's keys and its last hidden state come from prompts, from plain decodes and from accepted guesses.
TEST_P(Blocks, TheDraftHeadGuessesTheSameHoweverTheTextCameAbout) {
  hybrid_.add_draft_head();
  StepLimits limits = kLimits;
  limits.has_draft_head = true;
  limits.width = hybrid_.spec().width;
  const SamplingParams greedy{.temperature = 0};
  // Computes rows of the text with guesses after the first. Each sample is the text's next token.
  const auto advance = [&](Executor& executor, int start, int folded, std::vector<TokenId> rows,
                           int guesses) {
    Chunk chunk = chunk_of(start, static_cast<int>(rows.size()));
    chunk.tokens = rows;
    chunk.samples = guesses + 1;
    chunk.want = Want::kTokens;
    chunk.tentative = guesses;
    chunk.folded = folded;
    chunk.sampling = &greedy;
    std::vector<SampleRequest> samples;
    for (int row = chunk.rows() - chunk.samples; row < chunk.rows(); ++row) {
      samples.push_back({.slot = 0,
                         .forced = text_[start + row + 1],
                         .guess = rows[row],
                         .guesses = guesses > 0 ? row : 0});
    }
    return run(executor, {{chunk}}, samples).tokens;
  };
  const auto text = [&](int start, int count) { return std::vector(&text_[start], &text_[start + count]); };

  int same = 0;
  constexpr int kRounds = 10;
  for (int round = 0; round < kRounds; ++round) {
    const auto piecewise =
        load(hybrid_.spec(), limits,
             round % 2 == 0 ? std::vector<Shard>{} : std::vector<Shard>{{{0, 1}}, {{1, 3}}});
    advance(*piecewise, 0, 0, text(0, 10), 0);
    int start = 10;
    int folded = 0;
    while (start < 40 + 7 * round) {
      const int guesses = static_cast<int>(random_() % (kGuesses + 1));
      const int accepted = 1 + static_cast<int>(random_() % (guesses + 1));
      std::vector<TokenId> rows = text(start, 1 + guesses);
      if (accepted <= guesses) rows[accepted] = (rows[accepted] + 1) % RandomModel::kVocabSize;
      advance(*piecewise, start, folded, rows, guesses);
      start += accepted;
      folded = guesses > 0 ? accepted : 0;
    }
    const auto whole = load(hybrid_.spec(), limits);
    advance(*whole, 0, 0, text(0, start), 0);
    const std::vector rows{text_[start], kHeadGuess, kHeadGuess};
    same += std::ranges::equal(advance(*piecewise, start, folded, rows, 2) | std::views::drop(1),
                               advance(*whole, start, 0, rows, 2) | std::views::drop(1), {},
                               &ScoredToken::guess, &ScoredToken::guess)
                ? 1
                : 0;
  }
  EXPECT_GE(same, GetParam() == Processor::kCuda ? kRounds - 2 : kRounds);
}

TEST_P(Blocks, WindowLayersNeedOnlyThePagesThatTheySee) {
  const Hidden expected = hidden_of(*load(dense_.spec()), chunk_of(0, kLength));
  StepLimits limits = kLimits;
  limits.window = RandomModel::kWindow;
  limits.window_pages = 5;
  const auto executor = load(dense_.spec(), limits);
  for (int start = 0, rows = 0; start < kLength; start += rows) {
    rows = std::min(start % 3 == 0 ? 1 : 17, kLength - start);
    Chunk chunk = chunk_of(start, rows);
    std::vector<PageId> ring(chunk.pages.size(), -1);
    for (int page = std::max(start - limits.window + 1, 0) / kPageTokens; page < std::ssize(ring); ++page) {
      ring[page] = page % limits.window_pages;
    }
    chunk.window_pages = ring;
    ASSERT_TRUE(agree(hidden_of(*executor, chunk), rows_of(expected, start, rows))) << "at " << start;
  }
}

TEST_P(Blocks, EmbeddingsStandInForIds) {
  const auto executor = load(hybrid_.spec());
  const Hidden expected = hidden_of(*executor, chunk_of(0, 20));
  const WeightView& table = hybrid_.spec().input.front().as<Embedding>()->table.parts.front();
  std::vector<float> embeddings;
  for (const TokenId token : std::span(text_).first(20)) {
    const std::vector<float> row = decode(table.cut_rows({token, 1}));
    embeddings.insert(embeddings.end(), row.begin(), row.end());
  }
  Chunk chunk = chunk_of(0, 20);
  const std::vector<TokenId> placeholders(20);
  chunk.tokens = placeholders;
  chunk.embeddings = {{0, embeddings}};
  EXPECT_TRUE(agree(hidden_of(*executor, chunk), expected));
}

TEST_P(Blocks, OneStepReturnsTokensAndAPooledVector) {
  const auto executor = load(hybrid_.spec());
  const Hidden rows = hidden_of(*executor, chunk_of(0, 12));
  Hidden mean(hybrid_.spec().width);
  for (size_t i = 0; i < rows.size(); ++i) mean[i % mean.size()] += rows[i] / 12;
  Chunk sampled = chunk_of(0, 9);
  sampled.want = Want::kTokens;
  sampled.samples = 1;
  const std::array request{SampleRequest{.forced = 3, .top_logprobs = 0}};
  const float alone = run(*executor, {{sampled}}, request).tokens.at(0).logprob;

  Chunk pooled = chunk_of(0, 12);
  pooled.want = Want::kPooled;
  pooled.pages = std::span(pages_).last(1);
  pooled.to_state = 1;
  const StepResult both = run(*executor, {{pooled, sampled}}, request);
  const float tolerance = GetParam() == Processor::kCuda ? 0.1F : 1e-5F;
  EXPECT_THAT(both.hidden.at(0), testing::Pointwise(testing::FloatNear(tolerance), mean));
  EXPECT_NEAR(both.tokens.at(0).logprob, alone, tolerance);
}

TEST_P(Blocks, SeveralResidualStreamsCrossDevices) {
  ModelSpec spec = dense_.spec();
  spec.residual_streams = 2;
  for (Layer& layer : spec.layers) layer.emplace_back(MixStreams{});
  const Hidden whole = hidden_of(*load(spec), chunk_of(0, 30));
  EXPECT_FALSE(agree(whole, hidden_of(*load(dense_.spec()), chunk_of(0, 30))));
  EXPECT_TRUE(agree(
      hidden_of(*load(spec, kLimits, {{.layers = {0, 1}}, {.layers = {1, 2}}}), chunk_of(0, 30)), whole));
}

TEST_P(Blocks, SmallStepsOfAnEncoderShareAFewGraphs) {
  const ModelSpec spec = dense_.encoder();
  const StepLimits limits{.tokens = 400,
                          .sequences = 20,
                          .samples = 20,
                          .sequence_length = 256,
                          .vocab_size = RandomModel::kVocabSize,
                          .is_encoder = true};
  const auto executor = load(spec, limits);
  std::vector<Assignment> on_cpu;
  on_cpu.push_back({make_cpu_device(1), whole_model(spec)});
  DeviceExecutor reference(spec, std::move(on_cpu), limits, RunnerOptions{});
  for (int round = 0; round < 40; ++round) {
    Step step;
    for (int texts = 1 + round % (round < 20 ? 4 : 20); texts > 0; --texts) {
      const int rows = 1 + static_cast<int>(random_() % 20);
      const Want want = std::array{Want::kHiddenRows, Want::kPooled, Want::kFirstRow}[random_() % 3];
      step.chunks.push_back({.tokens = std::span(text_).subspan(random_() % 100, rows),
                             .samples = want == Want::kFirstRow ? 1 : rows,
                             .want = want,
                             .segments = {.second_text = rows / 2}});
    }
    const StepResult actual = run(*executor, step);
    for (size_t text = 0; text < step.chunks.size(); ++text)
      ASSERT_TRUE(agree(actual.hidden.at(text), hidden_of(reference, step.chunks[text])))
          << "round " << round;
  }
  if (GetParam() != Processor::kDeferred) return;
  EXPECT_EQ(probe_.recordings, 5);
  EXPECT_EQ(probe_.replays, 36);
}

TEST_P(Blocks, AModelMayHaveNoState) {
  ModelSpec spec = dense_.spec();
  for (Layer& layer : spec.layers) layer.erase(layer.begin(), layer.begin() + 2);
  StepLimits limits = kLimits;
  limits.pages = limits.states = 0;
  const auto executor = load(spec, limits);
  Chunk chunk = chunk_of(0, 30);
  chunk.pages = {};
  const Hidden all = hidden_of(*executor, chunk);
  chunk.samples = 2;
  EXPECT_TRUE(agree(hidden_of(*executor, chunk), rows_of(all, 28, 2)));
  EXPECT_TRUE(executor->page_pools().is_empty() && executor->state_pools().is_empty());
}

}  // namespace
}  // namespace stoker
