#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "engine/deferred_device.h"
#include "engine/random_model.h"
#include "runner/device_executor.h"

namespace stoker {
namespace {

// Two dense layers and three with experts.
class Placement : public testing::Test {
 protected:
  static constexpr StepLimits kLimits{.tokens = 64,
                                      .sequences = 4,
                                      .samples = 4,
                                      .sequence_length = 256,
                                      .pages = 16,
                                      .vocab_size = RandomModel::kVocabSize};
  static constexpr int kPromptRows = 50;  // Enough for all absent experts to be streamed, beside a slow CPU.

  Placement() {
    std::mt19937 random(3);
    for (TokenId& token : tokens_) token = static_cast<TokenId>(random() % RandomModel::kVocabSize);
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  std::unique_ptr<DeviceExecutor> place(const std::vector<Shard>& shards) {
    std::vector<Assignment> assignments;
    for (const Shard& shard : shards) {
      const bool on_cpu = shards.size() == 3 && assignments.empty();
      assignments.push_back({on_cpu ? make_cpu_device(1) : std::make_unique<DeferredDevice>(probe_), shard});
    }
    return std::make_unique<DeviceExecutor>(model_.spec(), std::move(assignments), kLimits,
                                            RunnerOptions{.host_threads = 1});
  }

  float score(Executor& executor, int start, int rows) {
    const std::array samples{SampleRequest{.forced = 7, .top_logprobs = 0}};
    executor.run_layers({{Chunk{
        .tokens = std::span(tokens_).subspan(start, rows), .start = start, .pages = pages_, .samples = 1}}});
    executor.sample(samples);
    return executor.collect().tokens.front().logprob;
  }

  // A prompt, a short chunk, and then single tokens.
  void expect_same_as_one_device(Executor& executor) {
    DeviceProbe unseen;
    std::vector<Assignment> whole;
    whole.push_back({std::make_unique<DeferredDevice>(unseen), whole_model(model_.spec())});
    DeviceExecutor reference(model_.spec(), std::move(whole), kLimits, {});
    for (int start = 0, rows = kPromptRows; start < std::ssize(tokens_);
         start += rows, rows = std::max(rows / 10, 1)) {
      ASSERT_NEAR(score(executor, start, rows), score(reference, start, rows), 1e-3) << "from " << start;
    }
  }

  RandomModel model_{3};
  DeviceProbe probe_;
  std::array<TokenId, 150> tokens_{};
  std::array<PageId, kLimits.pages> pages_{};
};

TEST_F(Placement, LayersOnSeveralDevices) {
  expect_same_as_one_device(*place({{.layers = {0, 1}}, {.layers = {1, 2}}, {.layers = {3, 2}}}));
  EXPECT_GT(probe_.replays, 100);
}

TEST_F(Placement, ExpertsInRamAreStreamedOnlyForLongChunks) {
  expect_same_as_one_device(
      *place({{.layers = {0, 5}, .absent_experts = {0, 0, 8, 3, 0}, .cpu_to_bus = 0.5}}));
  EXPECT_EQ(probe_.loaded_experts, (5 + 8) + (8 + 3));
  EXPECT_GT(probe_.replays, 90);
}

TEST_F(Placement, AFasterCpuKeepsTheExpertsThatFewTokensChoose) {
  expect_same_as_one_device(*place({{.layers = {0, 5}, .absent_experts = {0, 0, 8, 8, 0}}}));
  const int streamed = probe_.loaded_experts - 8;
  EXPECT_GT(streamed, 0);
  EXPECT_LT(streamed, 16);
}

TEST_F(Placement, MlpsInRamAreStreamedOnlyForLongChunks) {
  const std::vector<bool> in_ram{true, true, false, false, false};
  expect_same_as_one_device(
      *place({{.layers = {0, 1}, .ram_mlps = in_ram}, {.layers = {1, 4}, .ram_mlps = in_ram}}));
  EXPECT_EQ(probe_.streamed_matrices, 1 + 2 * 2);  // The embedding, and each MLP once.
  EXPECT_GT(probe_.replays, 180);
}

TEST_F(Placement, BusyExpertsTakeThePlacesOfIdleOnes) {
  std::fill(tokens_.begin() + kPromptRows, tokens_.end(), 5);
  const auto executor = place(
      {{.layers = {0, 5}, .absent_experts = {0, 0, 5, 5, 5}, .swaps_experts = true, .cpu_to_bus = 0.5}});
  probe_.loaded_experts = 0;
  expect_same_as_one_device(*executor);
  const int swaps = probe_.loaded_experts - 2 * 5;  // The last layer sees only the row that is sampled.
  EXPECT_GT(swaps, 0);
  EXPECT_LT(swaps, 12);
}

TEST_F(Placement, TakesTheMemoryThatWasCounted) {
  const std::vector<Shard> shards{
      {.layers = {0, 3}, .absent_experts = {0, 0, 4, 0, 0}, .ram_mlps = {true, false, false}},
      {.layers = {3, 2}}};
  const auto executor = place(shards);
  const DeferredDevice sizes(probe_);
  size_t counted = kLimits.pages * page_bytes(model_.spec());
  for (const Shard& shard : shards) {
    const DeclaredShard declared(model_.spec(), shard);
    counted += ShardWeights::bytes(declared, sizes) + DeviceExecutor::working_bytes(declared, sizes, kLimits);
  }
  EXPECT_EQ(probe_.allocated_bytes, counted);
}

TEST_F(Placement, PagesOfSeveralDevicesAreSavedAndRestored) {
  const std::vector<Shard> shards{{.layers = {0, 2}}, {.layers = {2, 3}}};
  const auto [first, second] = std::pair(place(shards), place(shards));
  score(*first, 0, kPageTokens);
  std::vector<std::byte> page(page_bytes(model_.spec()));
  const std::array copies{PageCopy{0, page.data()}};
  const auto [saves, restores] =
      std::pair(first->page_pools().make_copy_queue(), second->page_pools().make_copy_queue());
  saves->download(copies);
  saves->wait();
  restores->upload(copies);
  restores->wait();
  EXPECT_EQ(score(*second, kPageTokens, 3), score(*first, kPageTokens, 3));
}

}  // namespace
}  // namespace stoker
