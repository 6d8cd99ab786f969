#pragma once

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include <gtest/gtest.h>

#include "base/arithmetic.h"
#include "progressive/staged_scheduler.h"
#include "schedule/given_embeddings.h"
#include "schedule/pipeline.h"
#include "schedule/random_drafter.h"
#include "schedule/replies.h"
#include "schedule/simulated_executor.h"
#include "schedule/simulated_mover.h"

namespace stoker::simulation {

constexpr StepLimits kRoomy{.tokens = 64,
                            .sequences = 8,
                            .samples = 16,
                            .histories = 2,
                            .sequence_length = 2048,
                            .pages = 2048,
                            .vocab_size = kVocabSize};

inline GenerationRequest random_prompt(unsigned seed, int length, int max_tokens) {
  std::minstd_rand random(seed + 1);
  GenerationRequest request{.max_tokens = max_tokens};
  for (int i = 0; i < length; ++i) request.prompt.push_back(static_cast<TokenId>(random() / 7 % kVocabSize));
  return request;
}

// What enters the first layer.
inline std::vector<TokenId> inputs_of(const GenerationRequest& request) {
  std::vector<TokenId> inputs = request.prompt;
  for (const InputEmbeddings& input : request.embeddings) {
    std::ranges::transform(GivenEmbeddings::of(input).numbers, inputs.begin() + input.position,
                           token_of_embedding);
  }
  return inputs;
}

inline std::vector<float> expected_hidden(const GenerationRequest& request) {
  const std::vector<TokenId> inputs = inputs_of(request);
  std::vector<float> rows;
  for (size_t row = request.first_hidden_row; row < inputs.size(); ++row) {
    rows.push_back(hidden_state(logits_after(std::span(inputs).first(row + 1))));
  }
  if (request.want == Want::kHiddenRows) return rows;
  return {std::reduce(rows.begin(), rows.end()) / static_cast<float>(rows.size())};
}

// The reply by the model's definition, with no scheduler.
inline Reply expected_reply(const GenerationRequest& request, int context) {
  Reply reply{.finish = FinishReason::kLength};
  if (request.want != Want::kTokens)
    return {.hidden = expected_hidden(request), .finish = FinishReason::kLength};
  std::vector<TokenId> tokens = request.prompt;
  std::vector<TokenId> inputs = inputs_of(request);
  for (size_t i = 1; request.prompt_logprobs && i < tokens.size(); ++i) {
    reply.add(choose(logits_after(std::span(inputs).first(i)), 0, {}));
  }
  const auto* given = dynamic_cast<const AlternatingParity*>(request.constraint.get());
  AlternatingParity constraint(0, given != nullptr && given->rests());
  while (std::ssize(reply.tokens) < request.max_tokens && std::ssize(tokens) < context) {
    SampleRequest draw{.params = request.sampling, .position = static_cast<int>(tokens.size()), .forced = -1};
    if (request.constraint) draw.mask = constraint.allowed();
    const ScoredToken chosen = choose(logits_after(inputs), hash_of(tokens), draw);
    constraint.accept(chosen.token);
    tokens.push_back(chosen.token);
    inputs.push_back(chosen.token);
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
  Rig(const StepLimits& limits, bool asynchronous, int max_prefill_beside_decodes = 1 << 20,
      const TierLimits& tiers = {}, unsigned seed = 0, Stage stage = {},
      const TierLimits& snapshot_tiers = {}, const TierLimits& window_tiers = {})
      : executor(limits, asynchronous),
        mover(executor, {{tiers, snapshot_tiers, window_tiers}}, seed),
        scheduler(limits, {.most = max_prefill_beside_decodes}, mover.limits()),
        drafter(seed, limits.vocab_size),
        pipeline_(scheduler, executor, &mover, [this] { take_events(); }, [this] { return executor.now; }) {
    executor.exact_layers = stage.exact_layers;
    if (!stage.is_whole()) stages.emplace(scheduler, stage);
    if (limits.tentative > 0) scheduler.set_drafter(&drafter);
  }

  void enter_stage(Stage stage, bool keeps_cache = true) {
    pipeline_.drain();
    executor.exact_layers = stage.exact_layers;
    stages->enter_stage(stage, keeps_cache);
  }

  RequestId add(const GenerationRequest& request) {
    const RequestId id = sequences_.size();
    expected.push_back(expected_reply(request, executor.limits().sequence_length));
    replies.emplace_back();
    drafter.expect(id, request.prompt.size(), expected.back().tokens);
    sequences_.push_back(std::make_shared<Sequence>(id, request, executor.limits()));
    stages ? stages->add(sequences_.back()) : scheduler.add(sequences_.back());
    return id;
  }

  void cancel(RequestId id) {
    stages ? stages->abort(id, FinishReason::kCancelled) : scheduler.abort(id, FinishReason::kCancelled);
  }

  // Returns the tokens that came from the cache.
  int run_alone(const GenerationRequest& request) {
    const RequestId id = add(request);
    finish();
    return replies[id].cached_tokens;
  }

  void advance(int steps = 1) {
    for (int i = 0; i < steps; ++i) {
      pipeline_.advance();
      check_slots();
      check_pages(EntryKind::kPage, &SequenceState::full);
      check_pages(EntryKind::kWindowPage, &SequenceState::window);
      check_states();
    }
  }

  void finish() {
    int steps = 0;
    do {
      ASSERT_LT(++steps, 20000) << "no progress";
      advance();
    } while (pipeline_.is_busy() || scheduler.cache().expects_completions() || scheduler.awaits_input());
    for (const EntryKind kind : kEntryKinds) {
      for (const Tier tier : kTiers) EXPECT_EQ(scheduler.tiers(kind)[tier].held_count(), 0);
    }
    for (size_t i = 0; i < replies.size(); ++i) {
      EXPECT_LT(replies[i].cached_tokens, sequences_[i]->prompt_length + std::ssize(replies[i].tokens));
      Reply wanted = expected[i];
      if (replies[i].finish == FinishReason::kCancelled || replies[i].finish == FinishReason::kError) {
        wanted.tokens.resize(replies[i].tokens.size());
        wanted.scores.resize(replies[i].scores.size());
        wanted.hidden.resize(replies[i].hidden.size());
        wanted.finish = replies[i].finish;
      }
      expect_same_output(replies[i], wanted);
    }
  }

  int computed_rows() const { return std::reduce(executor.step_rows.begin(), executor.step_rows.end()); }

  SimulatedExecutor executor;
  SimulatedMover mover;
  Scheduler scheduler;
  std::optional<StagedScheduler> stages;
  RandomDrafter drafter;
  std::vector<Reply> replies;
  std::vector<Reply> expected;
  std::vector<RequestId> finish_order;

 private:
  void take_events() {
    std::vector<AddressedEvent> events = scheduler.take_events();
    if (stages) stages->mark_stages(events);
    for (const auto& [id, event] : events) {
      replies[id].add(event);
      if (event.finish) finish_order.push_back(id);
    }
  }

  void check_slots() const {
    std::set<int> slots;
    for (const auto& sequence : sequences_) {
      ASSERT_TRUE(sequence->slot < 0 || (slots.insert(sequence->slot).second && !sequence->finished));
    }
    ASSERT_EQ(scheduler.statistics().running, slots.size());
  }

  void check_pages(EntryKind kind, PageTable SequenceState::* table_of) const {
    const PagedGroup* group = scheduler.cache().paged_group(kind);
    if (!group) return;
    const PagePool& pool = scheduler.cache().tiers(kind)[Tier::kPool];
    std::map<PageId, int> holders;
    int reserved = 0;
    for (const auto& sequence : sequences_) {
      const PageTable& table = sequence->state.*table_of;
      ASSERT_TRUE(sequence->slot >= 0 || (table.pages.empty() && table.reserved == 0));
      reserved += table.reserved;
      for (const PageId page : std::span(table.pages).subspan(table.freed)) ++holders[page];
      check_table(sequence->state, table, pool);
    }
    for (PageId page = 0; page < pool.used_count(); ++page) {
      if (pool[page].is_arriving) ++holders[page];
    }
    for (const auto& [page, count] : holders) ASSERT_EQ(pool[page].holders, count);
    ASSERT_EQ(pool.held_count(), holders.size());
    ASSERT_EQ(group->available_pages(), pool.capacity() - std::ssize(holders) - reserved);
    ASSERT_GE(group->available_pages(), 0);
  }

  // Rows that were rolled back keep no page, and a page with a row that is not settled is nobody else's.
  static void check_table(const SequenceState& state, const PageTable& table, const PagePool& pool) {
    if (state.resumption.is_pending) return;
    ASSERT_EQ(table.size(), pages_for(state.computed + state.tentative));
    for (int index = state.computed / kPageTokens; index < table.size(); ++index) {
      ASSERT_TRUE(pool[table.pages[index]].holders == 1 && !pool[table.pages[index]].key);
    }
  }

  // The step last scheduled holds states too, so only those that sequences write have a known count.
  void check_states() const {
    const PagePool& pool = scheduler.cache().tiers(EntryKind::kSnapshot)[Tier::kPool];
    for (const auto& sequence : sequences_) {
      const Recurrence& recurrence = sequence->state.recurrence;
      for (const StateId id : {recurrence.id, recurrence.trailing.state}) {
        if (id == kNoState) continue;
        ASSERT_TRUE(sequence->slot >= 0 && pool[id].holders > 0);
        ASSERT_TRUE(!recurrence.owns_id || (pool[id].holders == 1 && !pool[id].key));
      }
    }
  }

  Pipeline pipeline_;
  std::vector<std::shared_ptr<Sequence>> sequences_;
};

class RandomTraffic {
 public:
  explicit RandomTraffic(unsigned seed) : random_(seed) {}

  int between(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }
  bool one_in(int count) { return between(1, count) == 1; }

  StepLimits limits(int longest = 120) {
    const int sequences = between(1, 6);
    const int length = between(40, longest);
    return {.tokens = sequences + between(0, 60),
            .sequences = sequences,
            .samples = sequences + between(0, 8),
            .histories = between(1, 2),
            .sequence_length = length,
            .pages = divide_up(length, kPageTokens) + between(0, 8),
            .vocab_size = kVocabSize};
  }

  // One that may have embeddings, or want hidden states.
  GenerationRequest any_request(int context) {
    GenerationRequest any = request(context);
    const int length = static_cast<int>(any.prompt.size());
    for (int position = 8 * between(0, 8); position < length && one_in(3); position += 24) {
      const int rows = std::min(one_in(2) ? 3 : 24, length - position);
      any.embeddings.push_back(given_at(position, std::vector<float>(rows, static_cast<float>(between(0, 1))),
                                        1, /*delay=*/position % 5));
    }
    if (any.constraint || any.prompt_logprobs || !one_in(5)) return any;
    any.want = one_in(2) ? Want::kHiddenRows : Want::kPooled;
    any.first_hidden_row = one_in(2) ? 0 : between(0, length - 1);
    return any;
  }

  GenerationRequest request(int context) {
    GenerationRequest request = random_prompt(between(0, 2), between(1, context - 1), between(0, 60));
    if (one_in(2)) request.prompt[between(0, static_cast<int>(request.prompt.size()) - 1)] = 0;
    if (one_in(2)) request.sampling.seed = random_();
    if (one_in(3)) request.sampling.presence_penalty = 1;
    if (one_in(3)) request.stop_tokens = {between(0, kVocabSize - 1), between(0, kVocabSize - 1)};
    if (one_in(5))
      request.constraint = std::make_shared<AlternatingParity>(one_in(2) ? 0 : between(1, 6), /*rests=*/true);
    if (one_in(6)) request.prompt_logprobs = 0;
    if (one_in(6)) request.cache_salt = "team";
    if (one_in(4)) request.tenant = between(1, 2);
    if (one_in(3)) request.group = kFirstGroup + 2 * request.tenant + between(0, 1);
    return request;
  }

 private:
  static constexpr RequestId kFirstGroup = 1000;  // Beyond the ids of requests.

  std::mt19937 random_;
};

}  // namespace stoker::simulation
