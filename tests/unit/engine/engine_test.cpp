#include "engine/engine.h"

#include <array>
#include <future>
#include <map>
#include <numeric>
#include <random>
#include <thread>
#include <tuple>

#include <gtest/gtest.h>

#include "engine/deferred_device.h"
#include "engine/random_model.h"
#include "runner/declared_shard.h"
#include "schedule/given_embeddings.h"
#include "schedule/replies.h"

namespace stoker {
namespace {

const ModelSpec& model(bool is_hybrid = false) {
  static const RandomModel plain;
  static const RandomModel hybrid(1, 2, true);
  return (is_hybrid ? hybrid : plain).spec();
}

std::vector<TokenId> random_tokens(unsigned seed, int count) {
  std::mt19937 random(seed);
  std::vector<TokenId> tokens(count);
  for (TokenId& token : tokens) token = static_cast<TokenId>(random() % RandomModel::kVocabSize);
  return tokens;
}

GenerationRequest greedy(std::vector<TokenId> prompt, int max_tokens) {
  return {
      .prompt = std::move(prompt), .sampling = {.temperature = 0}, .max_tokens = max_tokens, .logprobs = 3};
}

// Every feature, on prompts of which some share their beginning.
std::vector<GenerationRequest> mixed_requests() {
  std::vector<GenerationRequest> requests;
  for (int i = 0; i < 21; ++i) {
    GenerationRequest& request = requests.emplace_back(greedy(random_tokens(i % 4, 1 + 5 * i), 60 - i));
    if (i % 2 == 1) request.sampling = {.temperature = 0.9F, .top_p = 0.9F, .seed = 100U + i};
    if (i % 7 != 0) request.sampling.frequency_penalty = 0.4F;
    if (i % 3 == 0) request.sampling.repetition_penalty = 1.3F;
    if (i % 4 == 1) request.biases = {{i, 2}, {i + 1, -100}};
    if (i % 5 == 2) request.constraint = std::make_shared<AlternatingParity>();
    if (i % 6 == 4) request.prompt_logprobs = 2;
    if (i % 3 == 2) request.stop_tokens = random_tokens(i, 8);
  }
  return requests;
}

bool has_ram(const Engine& engine) {
  return engine.statistics().tiers[Tier::kRam].capacity[EntryKind::kWindowPage] > 0;
}

struct Pending {
  Submission submission;
  std::future<Reply> reply;
};

Pending submit(Engine& engine, GenerationRequest request) {
  auto state = std::make_shared<std::pair<Reply, std::promise<Reply>>>();
  auto future = state->second.get_future();
  const Submission submission = engine.submit(std::move(request), [state](const GenerationEvent& event) {
    state->first.add(event);
    if (event.finish) state->second.set_value(state->first);
  });
  return {submission, std::move(future)};
}

Reply generate(Engine& engine, GenerationRequest request) {
  return submit(engine, std::move(request)).reply.get();
}

// Submits from the engine's own thread, so that all arrive before one step.
std::vector<Reply> generate_together(Engine& engine, std::vector<GenerationRequest> requests) {
  std::promise<std::vector<Pending>> submitted;
  auto future = submitted.get_future();
  engine.submit(greedy({0}, 0), [&](const GenerationEvent& /*event*/) {
    std::vector<Pending> all;
    all.reserve(requests.size());
    for (GenerationRequest& request : requests) all.push_back(submit(engine, std::move(request)));
    submitted.set_value(std::move(all));
  });
  std::vector<Reply> replies;
  for (Pending& pending : future.get()) replies.push_back(pending.reply.get());
  return replies;
}

const std::vector<Reply>& lone_replies(bool is_hybrid) {
  static std::map<bool, std::vector<Reply>> known;
  std::vector<Reply>& replies = known[is_hybrid];
  if (!replies.empty()) return replies;
  Engine engine(load_model(model(is_hybrid), cpu_only(), {}));
  for (GenerationRequest& request : mixed_requests()) {
    request.cache_salt = std::to_string(replies.size());
    replies.push_back(generate(engine, std::move(request)));
  }
  return replies;
}

class SameOutput : public testing::TestWithParam<std::tuple<bool, bool>> {
 protected:
  static bool is_asynchronous() { return std::get<0>(GetParam()); }
  static bool is_hybrid() { return std::get<1>(GetParam()); }
  static size_t bytes_of_pages(int count) { return count * page_bytes(model(is_hybrid())); }

  LoadedModel load(const PlanOptions& options) {
    return load_model(model(is_hybrid()), is_asynchronous() ? deferred_gpus(probe_) : cpu_only(), options);
  }

  static void expect_lone_replies(Engine& engine) {
    const std::vector<Reply> replies = generate_together(engine, mixed_requests());
    for (size_t i = 0; i < replies.size(); ++i) {
      SCOPED_TRACE(i);
      expect_same_output(replies[i], lone_replies(is_hybrid())[i]);
    }
  }

  DeviceProbe probe_;
};
INSTANTIATE_TEST_SUITE_P(Devices, SameOutput, testing::Combine(testing::Bool(), testing::Bool()));

TEST_P(SameOutput, OfHiddenStatesInOneStepOrManyAndFromIdsOrEmbeddings) {
  const ModelSpec& spec = model(is_hybrid());
  const size_t width = spec.width;
  GenerationRequest request{.prompt = random_tokens(0, 70), .want = Want::kHiddenRows};
  Engine roomy(load({}));
  const std::vector<float> rows = generate(roomy, request).hidden;
  ASSERT_EQ(rows.size(), 70 * width);

  const WeightView& table = spec.input.front().as<Embedding>()->table.parts.front();
  std::vector<float> replaced;
  for (TokenId& token : std::span(request.prompt).subspan(20, 30)) {
    const std::vector<float> row = decode(table.cut_rows({std::exchange(token, 0), 1}));
    replaced.insert(replaced.end(), row.begin(), row.end());
  }
  request.embeddings = {given_at(20, replaced, spec.width)};
  Engine narrow(load({.max_num_seqs = 2, .max_num_batched_tokens = 13}));
  EXPECT_EQ(generate(narrow, request).hidden, rows);

  request.want = Want::kPooled;
  request.first_hidden_row = 66;
  Reply mean{.hidden = std::vector<float>(width), .finish = FinishReason::kLength};
  for (size_t i = 66 * width; i < rows.size(); ++i) mean.hidden[i % width] += rows[i] / 4;
  const Reply pooled = generate(narrow, request);
  expect_same_output(pooled, mean);
  EXPECT_EQ(pooled.cached_tokens, 64);
}

TEST_P(SameOutput, InABatchAndFromTheCache) {
  Engine engine(load({}));
  expect_lone_replies(engine);
  const uint64_t first_hits = engine.statistics().prefix_hits;
  expect_lone_replies(engine);
  EXPECT_GT(engine.statistics().prefix_hits, 2 * first_hits);
  if (is_asynchronous()) {
    EXPECT_EQ(probe_.recordings, 6);  // For 1, 2, 4, 8, 16 and 24 rows.
    EXPECT_GT(probe_.replays, 100);
  }
}

TEST_P(SameOutput, InSmallChunks) {
  for (const int tokens : {1, 7}) {
    Engine engine(load({.max_num_batched_tokens = tokens}));
    expect_lone_replies(engine);
  }
}

TEST_P(SameOutput, AfterPreemptions) {
  Engine engine(load({.kv_cache_memory_bytes = bytes_of_pages(14)}));
  expect_lone_replies(engine);
  EXPECT_GT(engine.statistics().preemptions, 2);
  EXPECT_EQ(engine.statistics().kv_usage(), 0);
}

TEST_P(SameOutput, AfterPreemptionsAndEvictionsToRam) {
  Engine engine(load({.max_num_seqs = 8,
                      .state_snapshots = 2,
                      .kv_cache_memory_bytes = bytes_of_pages(14),
                      .cache_ram_bytes = bytes_of_pages(2000)}));
  while (!has_ram(engine)) std::this_thread::yield();
  for (int round = 0; round < 3; ++round) expect_lone_replies(engine);
  EXPECT_GT(engine.statistics().tiers[Tier::kRam].hit_tokens, 300);
  EXPECT_EQ(engine.statistics().tiers[Tier::kRam].hit_snapshots > 0, is_hybrid());
  engine.reset_prefix_cache();
  for (const Tier tier : kTiers) {
    // A copy that is under way keeps its page until it ends.
    const auto filled = [&] {
      const TierStatistics of_tier = engine.statistics().tiers[tier];
      return std::reduce(of_tier.filled.values.begin(), of_tier.filled.values.end());
    };
    for (int i = 0; i < 10'000 && filled() > 0; ++i)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_EQ(filled(), 0);
  }
}

TEST(EngineWithRam, ARequestThatWaitsForAFetchCanBeCancelled) {
  DeviceProbe probe;
  const size_t page_bytes = stoker::page_bytes(model());
  Engine engine(load_model(model(), deferred_gpus(probe), {.kv_cache_memory_bytes = 16 * page_bytes}));
  const Plan& plan = engine.plan();
  EXPECT_EQ(probe.allocated_bytes, plan.weight_bytes + plan.working_bytes + plan.kv_bytes);
  while (!has_ram(engine)) std::this_thread::yield();
  for (const int seed : {0, 1}) generate(engine, greedy(random_tokens(seed, 250), 1));

  probe.copies_held = true;
  Pending fetching = submit(engine, greedy(random_tokens(0, 250), 1));
  while (engine.statistics().running == 0) std::this_thread::yield();
  engine.cancel(fetching.submission.id);
  EXPECT_EQ(fetching.reply.get().finish, FinishReason::kCancelled);
  probe.copies_held = false;
  probe.copies_held.notify_all();
  EXPECT_EQ(generate(engine, greedy(random_tokens(0, 250), 1)).cached_tokens, 240);
}

class EngineTest : public testing::Test {
 protected:
  void let_device_go() {
    probe_.held = false;
    probe_.held.notify_all();
  }

  DeviceProbe probe_;
  std::promise<std::string> failure_;
  Engine engine_{load_model(model(), deferred_gpus(probe_), {.max_num_seqs = 2, .cache_ram_bytes = 0}),
                 {.max_waiting_requests = 1, .on_failure = [this](auto& text) { failure_.set_value(text); }}};
};

TEST_F(EngineTest, AllocatesWhatThePlanSays) {
  const Plan& plan = engine_.plan();
  EXPECT_EQ(probe_.allocated_bytes, plan.weight_bytes + plan.working_bytes + plan.kv_bytes);
}

TEST_F(EngineTest, ScoresAPromptAsItScoredTheSameTokensWhenGenerating) {
  std::vector<TokenId> tokens = random_tokens(0, 1);
  const Reply generated = generate(engine_, greedy(tokens, 100));
  tokens.insert(tokens.end(), generated.tokens.begin(), generated.tokens.end());
  const Reply scored = generate(engine_, {.prompt = tokens, .max_tokens = 0, .prompt_logprobs = 3});
  EXPECT_EQ(scored.scores, generated.scores);
  EXPECT_TRUE(scored.tokens.empty());
  EXPECT_EQ(scored.finish, FinishReason::kLength);
}

TEST_F(EngineTest, PenaltiesSeeThePromptAndTheOutput) {
  GenerationRequest request = greedy({1, 2, 3}, 5);
  request.biases = {{1, 1000}, {2, 900}, {4, 800}};
  request.sampling.repetition_penalty = 2;
  request.sampling.frequency_penalty = 200;
  EXPECT_EQ(generate(engine_, request).tokens, (std::vector<TokenId>{4, 1, 2, 1, 2}));
}

TEST_F(EngineTest, EachMaskFollowsFromTheTokenBefore) {
  GenerationRequest request = greedy(random_tokens(0, 5), 20);
  request.constraint = std::make_shared<AlternatingParity>();
  const Reply reply = generate(engine_, request);
  ASSERT_EQ(reply.tokens.size(), 20);
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(reply.tokens[i] < 32 && reply.tokens[i] % 2 != i % 2) << i;
}

TEST_F(EngineTest, EndsAReplyAtTheEndOfTheContext) {
  const Reply reply = generate(engine_, greedy(random_tokens(0, 250), 100));
  EXPECT_EQ(reply.tokens.size(), 6);
  EXPECT_EQ(reply.finish, FinishReason::kLength);
}

TEST_F(EngineTest, RefusesWhenTheQueueIsFullAndCancelsWithinAStep) {
  probe_.held = true;
  std::array<Pending, 3> open;
  for (Pending& pending : open) pending = submit(engine_, greedy({1}, 100));
  EXPECT_EQ(submit(engine_, greedy({1}, 1)).submission.refusal, Refusal::kQueueFull);
  const EngineStatistics statistics = engine_.statistics();
  EXPECT_EQ(statistics.running + statistics.waiting, 3);

  for (const Pending& pending : open) engine_.cancel(pending.submission.id);
  let_device_go();
  for (Pending& pending : open) {
    const Reply reply = pending.reply.get();
    EXPECT_EQ(reply.finish, FinishReason::kCancelled);
    EXPECT_LE(reply.tokens.size(), 1);
  }
  EXPECT_EQ(engine_.statistics().kv_usage(), 0);
  EXPECT_EQ(generate(engine_, greedy({1}, 1)).tokens.size(), 1);
}

TEST_F(EngineTest, StoppingLetsOpenRequestsFinish) {
  Pending pending = submit(engine_, greedy({1}, 100));
  engine_.stop(Seconds(1000));
  EXPECT_EQ(pending.reply.get().tokens.size(), 100);
  EXPECT_EQ(submit(engine_, greedy({1}, 1)).submission.refusal, Refusal::kStopped);
}

TEST_F(EngineTest, StoppingEndsWhatOutlastsTheGrace) {
  probe_.held = true;
  Pending pending = submit(engine_, greedy({1}, 100));
  const std::jthread stopper([&] { engine_.stop(); });
  while (submit(engine_, greedy({1}, 1)).submission.refusal != Refusal::kStopped) std::this_thread::yield();
  let_device_go();
  EXPECT_EQ(pending.reply.get().finish, FinishReason::kShutdown);
}

TEST_F(EngineTest, ADeviceFailureReachesEveryRequestAndTheOwner) {
  probe_.held = true;
  std::array<Pending, 3> open;
  for (Pending& pending : open) pending = submit(engine_, greedy({1}, 100));
  probe_.broken = true;
  let_device_go();
  for (Pending& pending : open) EXPECT_EQ(pending.reply.get().error, "the device has failed");
  EXPECT_EQ(failure_.get_future().get(), "the device has failed");
  EXPECT_EQ(submit(engine_, greedy({1}, 1)).submission.refusal, Refusal::kStopped);
}

}  // namespace
}  // namespace stoker
