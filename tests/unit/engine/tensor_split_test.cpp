#include "runner/tensor_split.h"

#include <array>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "blocks/splitter.h"
#include "engine/deferred_device.h"
#include "engine/random_model.h"
#include "runner/parallel_executor.h"

namespace stoker {
namespace {

// An MLP that has gained a weight of which its `split` knows nothing.
struct ExtendedMlp : Mlp {
  VectorWeight extra;

  void declare(Declarations& declarations) {
    Mlp::declare(declarations);
    declarations.add(extra);
  }
};

// Whether the devices are asynchronous.
class TensorSplit : public testing::TestWithParam<bool> {
 protected:
  static constexpr StepLimits kLimits{.tokens = 64,
                                      .sequences = 4,
                                      .samples = 4,
                                      .sequence_length = 256,
                                      .pages = 16,
                                      .vocab_size = RandomModel::kVocabSize,
                                      .states = 1};

  std::unique_ptr<Device> make_device() {
    return GetParam() ? std::make_unique<DeferredDevice>(probe_) : make_cpu_device(1);
  }

  // Of a prompt, a short chunk, and then single tokens.
  static std::vector<float> scores(Executor& executor) {
    std::array<TokenId, 70> tokens{};
    std::ranges::generate(
        tokens, [random = std::mt19937(3)]() mutable { return random() % RandomModel::kVocabSize; });
    std::array<PageId, kLimits.pages> pages{};
    std::iota(pages.begin(), pages.end(), 0);
    std::vector<float> logprobs;
    for (int start = 0, rows = 50; start < std::ssize(tokens); start += rows, rows = std::max(rows / 10, 1)) {
      executor.run_layers({{Chunk{.tokens = std::span(tokens).subspan(start, rows),
                                  .start = start,
                                  .pages = pages,
                                  .samples = 1,
                                  .from_state = start == 0 ? kNoState : 0,
                                  .to_state = 0}}});
      executor.sample(std::array{SampleRequest{.forced = tokens[start], .top_logprobs = 0}});
      logprobs.push_back(executor.collect().tokens.front().logprob);
    }
    return logprobs;
  }

  SplitModel expect_same_as_one_device(const ModelSpec& spec, const std::vector<double>& shares) {
    std::vector<Assignment> whole;
    whole.push_back({make_cpu_device(1), whole_model(spec)});
    DeviceExecutor reference(spec, std::move(whole), kLimits, {});
    SplitModel split = split_model(spec, shares);
    std::vector<std::unique_ptr<Device>> devices(shares.size());
    std::ranges::generate(devices, [&] { return make_device(); });
    ParallelExecutor executor(split.ranks, std::move(devices), kLimits, {});

    const std::vector<float> expected = scores(reference);
    const std::vector<float> actual = scores(executor);
    for (size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(actual[i], expected[i], 2e-3) << "step " << i;
    return split;
  }

  DeviceProbe probe_;
};

INSTANTIATE_TEST_SUITE_P(Devices, TensorSplit, testing::Bool());

TEST_P(TensorSplit, EveryKindOfBlockIsSplit) {
  const RandomModel model(2, 2, /*is_hybrid=*/true);
  for (const std::vector<double>& shares : {std::vector{0.5, 0.5}, {0.7, 0.3}}) {
    const SplitModel split = expect_same_as_one_device(model.spec(), shares);
    EXPECT_EQ(split.why_whole, "");
    EXPECT_EQ(split.exchanges, 2 * 4 + 2);
  }
  EXPECT_EQ(probe_.replays > 0, GetParam());
}

TEST_P(TensorSplit, SparseAttentionIsSplitBetweenHyperConnections) {
  RandomModel model(2, 2, /*is_hybrid=*/true);
  model.add_streams();
  EXPECT_EQ(expect_same_as_one_device(model.spec(), {0.5, 0.5}).exchanges, 2 * 4 + 2);
}

TEST_P(TensorSplit, TiledValueHeadsStayWithTheirKeys) {
  const RandomModel model(0, 1, /*is_hybrid=*/true);
  ModelSpec spec = model.spec();
  GatedDeltaNet mixer = *spec.layers[0][1].as<GatedDeltaNet>();
  mixer.state.shape.order = HeadOrder::kTiled;
  spec.layers[0][1] = mixer;
  EXPECT_EQ(expect_same_as_one_device(spec, {0.5, 0.5}).why_whole, "");
}

TEST_P(TensorSplit, ABlockWithTooFewHeadsRunsWhole) {
  const RandomModel model(1);
  const SplitModel split = expect_same_as_one_device(model.spec(), {0.25, 0.25, 0.25, 0.25});
  EXPECT_EQ(split.why_whole, "1 KV heads are too few for 4 devices");
  EXPECT_EQ(split.exchanges, 3 + 2);
}

TEST_P(TensorSplit, ABlockWithAnUnknownWeightRunsWhole) {
  const RandomModel model;
  ModelSpec spec = model.spec();
  spec.layers[0][3] = ExtendedMlp{*spec.layers[0][3].as<Mlp>(), spec.layers[0][0].as<PreNorm>()->weight};
  const SplitModel split = expect_same_as_one_device(spec, {0.5, 0.5});
  EXPECT_TRUE(split.why_whole.starts_with("Stoker cannot yet split tensor"));
  EXPECT_EQ(split.exchanges, 3 + 2);
}

TEST(Splitter, SharesCoverEverythingOnce) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<double> shares(2 + random() % 3);
    std::ranges::generate(shares, [&] { return 1 + random() % 20; });
    const double total = std::reduce(shares.begin(), shares.end());
    for (double& share : shares) share /= total;
    const int unit = static_cast<int>(1 + random() % 4);
    const int count = static_cast<int>(unit * shares.size() + random() % 40);
    int end = 0;
    for (int rank = 0; rank < std::ssize(shares); ++rank) {
      const IndexRange own = Splitter(rank, shares).share(count, unit, "things");
      ASSERT_TRUE(own.first == end && own.first % unit == 0 && own.count >= unit);
      end = own.end();
    }
    EXPECT_EQ(end, count);
  }
}

}  // namespace
}  // namespace stoker
