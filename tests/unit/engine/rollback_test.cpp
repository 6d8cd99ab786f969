#include <gtest/gtest.h>

#include "engine/deferred_device.h"
#include "engine/random_model.h"
#include "runner/device_executor.h"
#include "schedule/pipeline.h"
#include "schedule/random_drafter.h"
#include "schedule/replies.h"

// The scheduler's rollbacks on the real executor, with window layers beside full attention or recurrent
// layers.
namespace stoker {
namespace {

enum class Layout { kCpu, kDeferred, kSplit };

// The last two have a draft head.
enum class RolledModel { kAttention, kHybrid, kStreams };

class Rollbacks : public testing::TestWithParam<std::tuple<Layout, RolledModel>> {
 protected:
  // Three requests at once, and then a second turn of the first.
  std::vector<Reply> converse(Layout layout, const std::vector<Reply>& to_guess) {
    const bool has_streams = std::get<RolledModel>(GetParam()) == RolledModel::kStreams;
    const bool is_hybrid = std::get<RolledModel>(GetParam()) != RolledModel::kAttention;
    RandomModel model(0, 2, is_hybrid);
    const bool has_head = is_hybrid && !to_guess.empty();
    if (has_head) model.add_draft_head();
    if (has_streams) model.add_streams();
    const StepLimits limits{.tokens = 32,
                            .sequences = 3,
                            .samples = 16,
                            .histories = 1,
                            .sequence_length = 256,
                            .pages = is_hybrid && !has_head && !has_streams ? 0 : 32,
                            .vocab_size = RandomModel::kVocabSize,
                            .states = is_hybrid ? 12 : 0,
                            .window = has_streams ? 0 : RandomModel::kWindow,
                            .window_pages = has_streams ? 0 : 24,
                            .tentative = 4,
                            .drafting = 3,
                            .has_draft_head = has_head,
                            .width = model.spec().width,
                            .residual_streams = model.spec().residual_streams};
    std::vector<Assignment> assignments;
    const int split = layout == Layout::kSplit ? 1 : 0;
    if (split > 0) assignments.push_back({make_cpu_device(1), {.layers = {0, split}}});
    assignments.push_back(
        {layout == Layout::kCpu ? make_cpu_device(2) : std::make_unique<DeferredDevice>(probe_),
         {.layers = {split, 2 - split}}});
    DeviceExecutor executor(model.spec(), std::move(assignments), limits, RunnerOptions{});
    Scheduler scheduler(limits, {.most = limits.tokens});
    RandomDrafter drafter(1, limits.vocab_size);
    drafter.uses_head = has_head;
    if (!to_guess.empty()) scheduler.set_drafter(&drafter);

    std::vector<Reply> replies(4);
    Pipeline pipeline(scheduler, executor, nullptr, [&] {
      for (const auto& [id, event] : scheduler.take_events()) replies[id].add(event);
    });
    for (RequestId id = 0; id < replies.size(); ++id) {
      GenerationRequest request{
          .prompt = std::vector<TokenId>(10, static_cast<TokenId>(id % 3)),
          .sampling = {.temperature = 3, .frequency_penalty = id == 1 ? 2.0F : 0, .seed = id},
          .biases = {{static_cast<TokenId>(id), 9}},
          .max_tokens = 64,
          .logprobs = 2};
      if (id == 3)
        request.prompt.insert(request.prompt.end(), replies[0].tokens.begin(), replies[0].tokens.end());
      if (!to_guess.empty()) drafter.expect(id, request.prompt.size(), to_guess[id].tokens);
      scheduler.add(std::make_shared<Sequence>(id, request, limits));
      while (id >= 2 && (scheduler.has_work() || pipeline.is_busy())) pipeline.advance();
    }
    statistics_ = scheduler.statistics();
    return replies;
  }

  DeviceProbe probe_;
  EngineStatistics statistics_;
};

INSTANTIATE_TEST_SUITE_P(, Rollbacks,
                         testing::Combine(testing::Values(Layout::kCpu, Layout::kDeferred, Layout::kSplit),
                                          testing::Values(RolledModel::kAttention, RolledModel::kHybrid,
                                                          RolledModel::kStreams)));

TEST_P(Rollbacks, ChangeNeitherTokensNorScoresNorCacheHits) {
  const std::vector<Reply> plain = converse(std::get<Layout>(GetParam()), {});
  const std::vector<Reply> drafted = converse(std::get<Layout>(GetParam()), plain);
  for (size_t i = 0; i < plain.size(); ++i) expect_same_output(drafted[i], plain[i]);
  EXPECT_EQ(drafted.back().cached_tokens, 64);
  EXPECT_GT(statistics_.drafts.accepted, 50);
  EXPECT_GT(statistics_.drafts.guesses, statistics_.drafts.accepted + 20);
  // The device alone knows the tokens of a step ahead, or of a guess, and the n-grams need them.
  if (std::get<RolledModel>(GetParam()) != RolledModel::kStreams) return;
  const std::vector<Reply> on_cpu = converse(Layout::kCpu, {});
  for (size_t i = 0; i < plain.size(); ++i) expect_same_output(on_cpu[i], plain[i]);
}

}  // namespace
}  // namespace stoker
