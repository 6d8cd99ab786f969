#include <gtest/gtest.h>

#include "base/error.h"
#include "schedule/rig.h"
#include "step/window.h"

// Window layers, rollbacks, embeddings and hidden states, on every mix of state groups.
namespace stoker::simulation {
namespace {

// The parameter says whether two steps are in flight.
using GroupsTest = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(Depths, GroupsTest, testing::Bool());

constexpr int kAnyShare = 1 << 20;

// A model has the groups whose bits are set.
constexpr unsigned kFull = 1;
constexpr unsigned kWindow = 2;
constexpr unsigned kRecurrent = 4;
constexpr unsigned kAllGroups = kFull | kWindow | kRecurrent;

StepLimits limits_with(unsigned groups, int window = 128, int window_pages = 256) {
  return {.tokens = 256,
          .sequences = 8,
          .samples = 64,
          .histories = 1,
          .sequence_length = 8400,
          .pages = (groups & kFull) != 0 ? 2048 : 0,
          .vocab_size = kVocabSize,
          .states = (groups & kRecurrent) != 0 ? 32 : 0,
          .window = (groups & kWindow) != 0 ? window : 0,
          .window_pages = (groups & kWindow) != 0 ? window_pages : 0};
}

StepLimits tight_limits(RandomTraffic& traffic, unsigned groups) {
  StepLimits limits = traffic.limits(200);
  limits.tokens += traffic.between(0, 60);
  limits.samples += traffic.between(0, 30);
  limits.tentative = traffic.one_in(4) ? traffic.between(0, kMostGuesses) : traffic.between(1, 6);
  limits.drafting = std::max(limits.sequences - traffic.between(0, 1), 1);
  if (traffic.one_in(2)) limits.pages += 30;
  if ((groups & kWindow) != 0) {
    limits.window = traffic.between(2, 80);
    limits.window_pages = std::min(pages_of_window(limits.window), pages_for(limits.sequence_length)) +
                          (traffic.one_in(3) ? traffic.between(0, 2) : traffic.between(3, 30));
  }
  if ((groups & kRecurrent) != 0) limits.states = limits.sequences + traffic.between(2, 10);
  if ((groups & kFull) == 0) limits.pages = 0;
  return limits;
}

PerKind<TierLimits> tiers_for(RandomTraffic& traffic, const StepLimits& limits) {
  PerKind<TierLimits> tiers{};
  if (traffic.one_in(4)) return tiers;
  const TierLimits common{.disk_pages = traffic.between(0, 2),
                          .transfer_pages = traffic.between(1, 4),
                          .ram_is_buffer = traffic.one_in(3),
                          .compute_is_slow = traffic.one_in(2)};
  const PerKind<int> pools{{limits.pages, limits.states, limits.window_pages}};
  for (const EntryKind kind : kEntryKinds) {
    if (pools[kind] == 0) continue;
    tiers[kind] = common;
    tiers[kind].ram_pages = traffic.between(1, 30);
    tiers[kind].disk_pages *= traffic.between(1, 30);
  }
  return tiers;
}

Rig rig_with(const StepLimits& limits, bool asynchronous, const PerKind<TierLimits>& tiers, unsigned seed = 0,
             int share = kAnyShare) {
  const auto& [pages, snapshots, windows] = tiers.values;
  return {limits, asynchronous, share, pages, seed, {}, snapshots, windows};
}

PerKind<TierLimits> same_tiers(const StepLimits& limits, const TierLimits& each) {
  const auto if_any = [&](int pool) { return pool > 0 ? each : TierLimits{}; };
  return {{if_any(limits.pages), if_any(limits.states), if_any(limits.window_pages)}};
}

GenerationRequest next_turn(GenerationRequest request, const std::vector<TokenId>& reply) {
  request.prompt.insert(request.prompt.end(), reply.begin(), reply.end());
  request.prompt.resize(request.prompt.size() + 20, 1);
  return request;
}

void send_random_traffic(Rig& rig, RandomTraffic& traffic) {
  const int context = rig.executor.limits().sequence_length;
  for (int i = 0; i < 16; ++i) {
    GenerationRequest request = traffic.any_request(context);
    if (traffic.one_in(2)) {  // One of a few that come back, and so find what has left the pool.
      const int user = traffic.between(3, 7);
      request = random_prompt(user, context * user / 9, traffic.between(1, 60));
    }
    rig.add(request);
    rig.advance(traffic.one_in(2) ? 0 : traffic.between(1, 40));
    if (traffic.one_in(4)) rig.cancel(traffic.between(i / 2, i));
    if (!traffic.one_in(40)) continue;
    rig.scheduler.reset_cache();
    rig.mover.clear_disk();
  }
  rig.finish();
  rig.scheduler.begin_flush();
  rig.finish();
}

TEST_P(GroupsTest, RandomTrafficWithRollbacksGivesEveryoneTheOutputOfALoneRun) {
  const unsigned first_seed = 30 * GTEST_FLAG_GET(random_seed);  // 0 unless it is given.
  for (unsigned groups = 1; groups <= kAllGroups; ++groups) {
    EngineStatistics sums;
    for (unsigned seed = first_seed; seed < first_seed + 30 && !HasFailure(); ++seed) {
      SCOPED_TRACE(testing::Message() << "groups " << groups << ", seed " << seed);
      RandomTraffic traffic(8 * seed + groups);
      const StepLimits limits = tight_limits(traffic, groups);
      const PerKind<TierLimits> tiers = tiers_for(traffic, limits);
      Rig rig = rig_with(limits, GetParam(), tiers, seed, traffic.between(1, 100));
      rig.drafter.errors_one_in = traffic.between(2, 20);
      for (SimulatedTiers* of_kind : {&rig.mover.pages, &rig.mover.snapshots, &rig.mover.windows}) {
        of_kind->faults_one_in = traffic.between(0, 40);
      }
      send_random_traffic(rig, traffic);
      const EngineStatistics run = rig.scheduler.statistics();
      sums.drafts.guesses += run.drafts.guesses;
      sums.drafts.accepted += run.drafts.accepted;
      sums.prefix_hits += run.prefix_hits - run.tiers[Tier::kPool].hit_tokens;
    }
    EXPECT_GT(sums.drafts.accepted, 1000);
    EXPECT_GT(sums.drafts.guesses - sums.drafts.accepted, 300);
    EXPECT_GT(sums.prefix_hits, 0) << "none from RAM or disk, with groups " << groups;
  }
}

TEST_P(GroupsTest, RightGuessesSaveStepsAndTheNextTurnStillFindsTheReply) {
  for (unsigned groups = 1; groups <= kAllGroups; ++groups) {
    StepLimits limits = limits_with(groups);
    limits.tentative = 4;
    limits.drafting = 1;
    Rig rig(limits, GetParam());
    rig.drafter.errors_one_in = 0;
    const GenerationRequest request = random_prompt(0, 50, 202);
    rig.run_alone(request);
    EXPECT_EQ(rig.scheduler.statistics().steps, 2 + 200 / 5);
    EXPECT_EQ(rig.run_alone(next_turn(request, rig.replies[0].tokens)), 240) << groups;
  }
}

TEST_P(GroupsTest, OneWindowOfPagesRunsAnyLengthAndServesTheNextTurn) {
  for (const unsigned groups : {kWindow, kFull | kWindow}) {
    Rig rig(limits_with(groups, 128, pages_of_window(128)), GetParam());
    const GenerationRequest request = random_prompt(0, 1000, 40);
    rig.run_alone(request);
    EXPECT_EQ(rig.run_alone(next_turn(request, rig.replies[0].tokens)), 1024);
  }
}

TEST_P(GroupsTest, TheWindowsOfTheSystemPromptAndTheLastTurnOutlastALongReply) {
  Rig rig(limits_with(kWindow, 128, 64), GetParam());
  GenerationRequest chat = random_prompt(0, 1005, 900);
  chat.turn_ends = {500, 1000};
  rig.run_alone(chat);
  chat.max_tokens = 1;
  chat.prompt.resize(1000);
  EXPECT_EQ(rig.run_alone(next_turn(chat, {})), 992);  // The template has dropped the reply.
  chat.prompt.resize(500);
  chat.turn_ends = {500, 520};
  EXPECT_EQ(rig.run_alone(next_turn(chat, {})), 496);
}

TEST_P(GroupsTest, OnlyTheWindowsThatWillServeAgainGoToRamAndDisk) {
  for (const Tier tier : {Tier::kRam, Tier::kDisk}) {
    const StepLimits limits = limits_with(kWindow, 128, 24);
    const TierLimits disk{.ram_pages = 4, .disk_pages = 512, .ram_is_buffer = true, .compute_is_slow = true};
    Rig rig = rig_with(limits, GetParam(),
                       same_tiers(limits, tier == Tier::kRam ? TierLimits{.ram_pages = 512} : disk));
    for (unsigned user = 0; user < 4; ++user) rig.run_alone(random_prompt(user, 1000, 20));
    EXPECT_LE(rig.scheduler.statistics().tiers[tier].filled[EntryKind::kWindowPage], 4 * 9);
    EXPECT_EQ(rig.run_alone(next_turn(random_prompt(0, 1000, 20), rig.replies[0].tokens)), 1008);
    EXPECT_EQ(rig.scheduler.statistics().tiers[tier].hit_tokens, 1008);
  }
}

TEST_P(GroupsTest, RequestsThatArriveTogetherComputeTheirPrefixOnce) {
  for (unsigned groups = 1; groups <= kAllGroups; ++groups) {
    Rig rig(limits_with(groups), GetParam());
    for (int i = 0; i < 8; ++i) rig.add(random_prompt(0, 1603, 1));
    rig.finish();
    EXPECT_EQ(rig.computed_rows(), 1600 + 8 * 3) << groups;
  }
}

TEST_P(GroupsTest, PromptsShareTheCacheUpToTheFirstEmbeddingsThatDiffer) {
  Rig rig(limits_with(kFull), GetParam());
  GenerationRequest request = random_prompt(0, 100, 3);
  rig.run_alone(request);
  request.embeddings = {given_at(20, {1, 2, 3}), given_at(70, {4})};
  EXPECT_EQ(rig.run_alone(request), 16);
  EXPECT_EQ(rig.run_alone(request), 96);
  request.embeddings[1] = given_at(70, {5});
  EXPECT_EQ(rig.run_alone(request), 64);
  request.embeddings[0].position = 21;
  EXPECT_EQ(rig.run_alone(request), 16);
}

TEST_P(GroupsTest, EmbeddingsAreClaimedOnlyWhileTheirTokensAreComputed) {
  Rig rig(limits_with(kFull), GetParam());
  GenerationRequest request = random_prompt(0, 100, 50);
  request.embeddings = {given_at(20, {1, 2, 3}, 1, /*delay=*/10)};
  const auto& claims = GivenEmbeddings::of(request.embeddings[0]).claims;
  const RequestId waiting = rig.add(request);
  const RequestId other = rig.add(random_prompt(1, 10, 50));
  rig.advance(8);
  EXPECT_TRUE(rig.replies[waiting].tokens.empty());
  EXPECT_GE(rig.replies[other].tokens.size(), 6);
  rig.advance(8);
  EXPECT_FALSE(rig.replies[waiting].tokens.empty());
  EXPECT_TRUE(claims.at(0).expired());
  rig.finish();
  rig.run_alone(request);
  EXPECT_EQ(claims.size(), 1);
}

TEST_P(GroupsTest, AModelWithoutStateReadsEachPromptInOneStep) {
  Rig rig(limits_with(0), GetParam(), 16);
  for (int i = 0; i < 20; ++i) {
    GenerationRequest request = random_prompt(i % 2, 256 - 13 * i, 0);
    request.want = i % 3 == 0 ? Want::kHiddenRows : Want::kPooled;
    rig.add(request);
  }
  rig.finish();
  EXPECT_EQ(rig.scheduler.statistics().prefix_hits, 0);
  EXPECT_THROW(Sequence(0, {.prompt = std::vector<TokenId>(257), .want = Want::kPooled}, limits_with(0)),
               Error);
  EXPECT_THROW(Sequence(0, random_prompt(0, 10, 1), limits_with(0)), Error);
}

TEST_P(GroupsTest, NanEndsItsRequestAndStaysInNoTier) {
  for (unsigned groups = 1; groups <= kAllGroups; ++groups) {
    SCOPED_TRACE(groups);
    const StepLimits limits = limits_with(groups, 128, 40);
    Rig rig = rig_with(limits, GetParam(),
                       same_tiers(limits, {.ram_pages = 8, .disk_pages = 256, .ram_is_buffer = true}));
    GenerationRequest request = random_prompt(0, 3000, 5);
    request.turn_ends = {400, 2990};
    if (groups % 3 == 0)
      request = {.prompt = request.prompt, .want = Want::kPooled, .first_hidden_row = 2900};
    rig.executor.nan_position = 100;
    rig.add(request);
    rig.add(random_prompt(1, 10, 5));
    rig.finish();
    EXPECT_EQ(rig.replies[0].finish, FinishReason::kError);
    EXPECT_EQ(rig.replies[1].finish, FinishReason::kLength);
    for (const TierStatistics& tier : rig.scheduler.statistics().tiers.values) {
      EXPECT_EQ(tier.filled.values, (std::array{0, 0, 0}));
    }
    EXPECT_TRUE(rig.mover.pages.disk.empty() && rig.mover.snapshots.disk.empty() &&
                rig.mover.windows.disk.empty());

    rig.executor.nan_position.reset();
    EXPECT_EQ(rig.run_alone(request), 0);
    EXPECT_EQ(rig.replies[2].finish, FinishReason::kLength);
  }
}

TEST(Sequence, AnImageAdvancesThePositionByItsLongerSide) {
  GenerationRequest request = random_prompt(0, 14, 1);
  request.embeddings = {given_at(2, std::vector<float>(6)), given_at(9, std::vector<float>(4))};
  request.embeddings[0].grid_columns = 3;
  request.embeddings[1].grid_columns = 2;
  const Sequence sequence(0, request, kRoomy);
  const std::vector<std::array<int, 3>> expected{{0, 0, 0}, {1, 1, 1}, {2, 2, 2}, {2, 2, 3}, {2, 2, 4},
                                                 {2, 3, 2}, {2, 3, 3}, {2, 3, 4}, {5, 5, 5}, {6, 6, 6},
                                                 {6, 6, 7}, {6, 7, 6}, {6, 7, 7}, {8, 8, 8}};
  for (int token = 0; token < 14; ++token) {
    const auto [time, row, column] = rope_offsets_at(sequence.embeddings.grids(), token);
    EXPECT_EQ((std::array{token + time, token + row, token + column}), expected[token]) << token;
  }
}

TEST(Sequence, RefusesEmbeddingsAndHiddenRowsThatDoNotFitThePrompt) {
  const auto with = [&](std::vector<InputEmbeddings> embeddings) {
    return Sequence(0, {.prompt = {1, 2, 3}, .embeddings = std::move(embeddings)}, kRoomy)
        .embeddings.claim(0, 3);
  };
  EXPECT_EQ(with({given_at(0, {1, 2}), given_at(2, {3})}), 3);
  EXPECT_THROW(with({given_at(0, {})}), Error);
  EXPECT_THROW(with({given_at(-1, {1})}), Error);
  EXPECT_THROW(with({given_at(2, {1, 2})}), Error);
  EXPECT_THROW(with({given_at(0, {1, 2}), given_at(1, {3})}), Error);
  EXPECT_THROW(Sequence(0, {.prompt = {1}, .want = Want::kPooled, .first_hidden_row = 1}, kRoomy), Error);
}

}  // namespace
}  // namespace stoker::simulation
