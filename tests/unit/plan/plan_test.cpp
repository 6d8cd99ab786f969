#include "plan/plan.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <string>
#include <utility>

#include <gtest/gtest.h>

#include "base/units.h"
#include "plan/load_guard.h"
#include "step/window.h"

namespace stoker {
namespace {

constexpr int kLayers = 32;

Machine with_gpus(std::initializer_list<int> gibibytes) {
  Machine machine{128 * kGiB};
  for (const int size : gibibytes) machine.gpus.push_back({.free_bytes = size * kGiB});
  return machine;
}
Machine with_gpu(int gibibytes) { return with_gpus({gibibytes}); }
Machine with_ram(uint64_t gibibytes) { return {gibibytes * kGiB}; }

// 15 GiB of weights, and 16 GiB of KV for the full context. A token in a step takes 256 KiB.
Footprint footprint(uint64_t layer_bytes, LayerExperts experts) {
  const auto needs = [=](const Plan& plan) {
    const Placement& placement = plan.placement;
    const auto of_layers = [&](int count) {
      return Needs{.weight_bytes = count * layer_bytes,
                   .page_bytes = 64 * kKiB * count,
                   .working_bytes = count == 0 ? 0 : 256 * kKiB * plan.max_num_batched_tokens};
    };
    const auto absent = [&](LayerRange layers) {
      const auto first = placement.ram_experts.begin() + layers.first;
      return std::accumulate(first, first + layers.count, 0);
    };
    ModelNeeds all{.ram = of_layers(placement.cpu_layers)};
    all.ram.runtime_bytes = 64 * kMiB;
    all.ram.weight_bytes += absent({0, kLayers}) * experts.stored_bytes_each;
    if (plan.load_mode == LoadMode::kMmap) all.ram.mapped_bytes = all.ram.weight_bytes;
    for (size_t card = 0; card < placement.gpu_layers.size(); ++card) {
      const LayerRange layers = placement.gpu_shard(card).layers;
      all.gpus.push_back(of_layers(layers.count));
      all.gpus.back().weight_bytes +=
          (layers.count * experts.count - absent(layers)) * experts.stored_bytes_each;
    }
    return all;
  };
  return {.context_length = 131072,
          .page_bytes = 2 * kMiB,
          .layers = std::vector(kLayers, experts),
          .weights_per_token = 2'000'000'000,
          .needs = needs};
}

Footprint dense() { return footprint(480 * kMiB, {}); }
Footprint mixture() { return footprint(32 * kMiB, {.count = 64, .stored_bytes_each = 7 * kMiB}); }

// A state takes 160 MiB, and only every fourth layer has KV.
Footprint hybrid(Footprint model = dense()) {
  constexpr uint64_t kLayerStateBytes = 160 * kMiB / (kLayers / 4 * 3);
  model.page_bytes = kMiB;
  model.state_bytes = kLayerStateBytes * (kLayers / 4 * 3);
  model.needs = [plain = model.needs](const Plan& plan) {
    const auto set = [&](Needs& needs, LayerRange layers) {
      const int attending = layers.end() / 4 - layers.first / 4;
      needs.page_bytes = 128 * kKiB * attending;
      needs.state_pool_bytes = kLayerStateBytes * (layers.count - attending) * plan.states;
    };
    ModelNeeds all = plain(plan);
    set(all.ram, plan.placement.cpu_shard().layers);
    for (size_t card = 0; card < all.gpus.size(); ++card)
      set(all.gpus[card], plan.placement.gpu_shard(card).layers);
    return all;
  };
  return model;
}

// Of every `period` layers the last has full attention, and the others a window. With 0, all have a window.
Footprint windowed(int window, int period, Footprint model = dense()) {
  const auto split = [=](auto& sizes) {
    const uint64_t full = period == 0 ? 0 : sizes.page_bytes / period;
    sizes.window_page_bytes = std::exchange(sizes.page_bytes, full) - full;
  };
  split(model);
  model.window = window;
  model.needs = [=, plain = model.needs](const Plan& plan) {
    ModelNeeds all = plain(plan);
    split(all.ram);
    std::ranges::for_each(all.gpus, split);
    return all;
  };
  return model;
}

Plan plan_on(const Machine& machine, const PlanOptions& options = {}) {
  return make_plan(dense(), machine, options);
}

int experts_in_ram(const Plan& plan) {
  return std::accumulate(plan.placement.ram_experts.begin(), plan.placement.ram_experts.end(), 0);
}

std::string refusal(const Machine& machine, const PlanOptions& options = {},
                    const Footprint& model = dense()) {
  try {
    throw_if_refused(make_plan(model, machine, options).report);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

testing::AssertionResult says(const std::string& text, std::initializer_list<std::string_view> phrases) {
  for (const std::string_view phrase : phrases) {
    if (text.find(phrase) == std::string::npos)
      return testing::AssertionFailure() << phrase << " is not in " << text;
  }
  return testing::AssertionSuccess();
}

TEST(Plan, GivesThePoolWhatIsLeftOfAGpu) {
  const Plan plan = plan_on(with_gpu(80));
  EXPECT_EQ(plan.kv_bytes, (80 - 15 - 1 - 1) * kGiB);
  EXPECT_EQ(plan.max_model_len, 131072);
  EXPECT_EQ(plan.max_num_seqs, 256);
  EXPECT_EQ(plan.max_num_batched_tokens, 4096);
}

TEST(Plan, LengthensStepsOnlyOnAFastCardWithRoomToSpare) {
  const auto step_on = [](double bytes_per_second, const PlanOptions& options = {}) {
    Machine machine = with_gpu(80);
    machine.gpus.front().bytes_per_second = bytes_per_second;
    return plan_on(machine, options).max_num_batched_tokens;
  };
  EXPECT_EQ(step_on(3.35e12), 8192);
  EXPECT_EQ(step_on(2e12), 4096);
  EXPECT_EQ(step_on(3.35e12, {.gpu_memory = {24 * kGiB}}), 4096);
  EXPECT_EQ(step_on(3.35e12, {.is_one_of_several = true}), 4096);
  EXPECT_EQ(step_on(3.35e12, {.max_num_batched_tokens = 2048}), 2048);
}

TEST(Plan, KeepsToAGpuBudget) {
  EXPECT_EQ(plan_on(with_gpu(80), {.gpu_memory = {20 * kGiB}}).report.gpus.at(0).peak_bytes(), 20 * kGiB);
  EXPECT_TRUE(says(refusal(with_gpu(24), {.gpu_memory = {30 * kGiB}}), {"24.0 GiB free"}));
  EXPECT_TRUE(says(refusal(with_gpu(80), {.gpu_memory = {12 * kGiB}, .n_gpu_layers = 99}),
                   {"the budget is 12.0 GiB"}));
}

TEST(Plan, SpendsMemoryOnContextAndLayersBeforeStepSize) {
  const auto beside_weights = [](uint64_t mebibytes) {
    const Plan plan = plan_on(with_gpu(80), {.gpu_memory = {15 * kGiB + mebibytes * kMiB}});
    EXPECT_EQ(plan.placement.cpu_layers, 0);
    return std::pair(plan.max_model_len, plan.max_num_batched_tokens);
  };
  EXPECT_EQ(beside_weights(4096 + 1024), std::pair(32768, 4096));
  EXPECT_EQ(beside_weights(4096 + 256), std::pair(32768, 1024));
  EXPECT_EQ(beside_weights(2048 + 128), std::pair(16384, 512));
  EXPECT_EQ(beside_weights(512 + 128), std::pair(4096, 512));
}

TEST(Plan, CountsUnifiedMemoryAsRam) {
  const Plan plan = plan_on({64 * kGiB, {{.free_bytes = 62 * kGiB, .is_unified = true}}});
  EXPECT_GT(plan.report.ram.peak_bytes(), 50 * kGiB);
  EXPECT_EQ(plan.report.verdict(), Verdict::kOk);
}

TEST(Plan, GivesThePoolAtMostAQuarterOfRam) {
  EXPECT_EQ(plan_on(with_ram(128)).kv_bytes, 32 * kGiB);
  EXPECT_LT(plan_on(with_ram(20)).kv_bytes, kGiB);
  EXPECT_EQ(plan_on(with_ram(48), {.max_model_len = 131072}).kv_bytes, 16 * kGiB);
}

TEST(Plan, WarnsAboveEightyPercentOfRamAndRefusesAboveNinety) {
  for (const LoadMode mode : {LoadMode::kRead, LoadMode::kMlock}) {
    EXPECT_EQ(plan_on(with_ram(20), {.load_mode = mode}).report.verdict(), Verdict::kOk);
    EXPECT_EQ(plan_on(with_ram(18), {.load_mode = mode}).report.verdict(), Verdict::kWarn);
    EXPECT_TRUE(says(refusal(with_ram(16), {.load_mode = mode}),
                     {"16.0 GiB", "--load-mode mmap", "--load-guard off"}));
    EXPECT_EQ(plan_on(with_ram(16), {.load_guard = false, .load_mode = mode}).report.verdict(),
              Verdict::kWarn);
  }
}

TEST(Plan, MapsWeightsOnlyWhereThatHelps) {
  EXPECT_EQ(plan_on(with_ram(20)).load_mode, LoadMode::kRead);
  EXPECT_EQ(plan_on(with_ram(20), {.cache_ram_bytes = 8 * kGiB}).load_mode, LoadMode::kRead);
  EXPECT_EQ(plan_on(with_ram(20), {.kv_cache_memory_bytes = 30 * kGiB}).load_mode, LoadMode::kRead);
  EXPECT_EQ(plan_on(with_ram(18)).load_mode, LoadMode::kMmap);
  const Plan larger_than_ram = plan_on(with_ram(8));
  EXPECT_EQ(larger_than_ram.max_model_len, 4096);
  EXPECT_TRUE(says(format_table(larger_than_ram.report), {"are mapped", "read from disk", "Verdict: warn"}));
}

TEST(Placement, KeepsAllExpertsOnACardThatHasRoom) {
  const Plan plan = make_plan(mixture(), with_gpu(24), {});
  EXPECT_EQ(experts_in_ram(plan), 0);
  EXPECT_EQ(plan.kv_bytes, 7 * kGiB);
}

TEST(Placement, GivesKvItsShareAndExpertsTheRest) {
  const Plan plan = make_plan(mixture(), with_gpu(80), {.gpu_memory = {14 * kGiB}});
  EXPECT_EQ(plan.report.kv_tokens, 32768);
  EXPECT_EQ(experts_in_ram(plan), 2048 - (14 - 1 - 4 - 1) * 1024 / 7);
  const auto [fewest, most] = std::ranges::minmax(plan.placement.ram_experts);
  EXPECT_LE(most - fewest, 1);
  EXPECT_TRUE(plan.placement.swaps_experts);
  EXPECT_TRUE(says(format_table(plan.report), {"KV cache of 32,768 tokens", "878 of 2,048 experts"}));

  const Plan given =
      make_plan(mixture(), with_gpu(80),
                {.max_model_len = 8192, .gpu_memory = {14 * kGiB}, .load_mode = LoadMode::kRead});
  EXPECT_EQ(experts_in_ram(given), 2048 - (14 - 1 - 1 - 1) * 1024 / 7);
  EXPECT_FALSE(given.maps_experts());
}

TEST(Placement, ShortensTheContextBeforeLayersLeave) {
  for (const Plan& plan : {make_plan(mixture(), with_gpu(5), {}), plan_on(with_gpu(18))}) {
    EXPECT_EQ(plan.placement.cpu_layers, 0);
    EXPECT_LT(plan.max_model_len, 32768);
    EXPECT_EQ(plan.report.verdict(), Verdict::kOk);
  }
}

TEST(Placement, TakesALargerChunkForMoreStreamedExperts) {
  EXPECT_EQ(make_plan(mixture(), with_gpu(16), {}).max_num_batched_tokens, 4096);
  EXPECT_EQ(make_plan(mixture(), with_gpu(10), {}).max_num_batched_tokens, 8192);
  EXPECT_EQ(make_plan(mixture(), with_gpu(10), {.cpu_moe = true}).max_num_batched_tokens, 8192);
  EXPECT_EQ(make_plan(mixture(), with_gpu(7), {}).max_num_batched_tokens, 4096);
}

TEST(Placement, ObeysExpertsPlacedByHand) {
  std::vector<int> expected(kLayers);
  std::fill_n(expected.begin(), 5, 64);
  const Plan plan = make_plan(mixture(), with_gpu(80), {.n_cpu_moe = 5});
  EXPECT_EQ(plan.placement.ram_experts, expected);
  EXPECT_FALSE(plan.placement.swaps_experts);
  EXPECT_EQ(experts_in_ram(make_plan(mixture(), with_gpu(80), {.cpu_moe = true})), 2048);
  EXPECT_TRUE(says(refusal(with_gpu(12), {.n_cpu_moe = 5}, mixture()), {"does not fit", "--n-cpu-moe"}));
}

TEST(Placement, SplitsADenseModelByLayers) {
  const Plan plan = plan_on(with_gpu(13));
  EXPECT_EQ(plan.report.kv_tokens, 32768);
  EXPECT_EQ(plan.placement.gpu_layers, std::vector{(12 * 1024 - 128) / (480 + 128)});
  EXPECT_TRUE(says(format_table(plan.report), {"12 on the CPU, 20 on GPU"}));
  EXPECT_EQ(plan_on(with_gpu(80), {.n_gpu_layers = 10}).placement.cpu_layers, 22);
  EXPECT_EQ(plan_on(with_gpu(80), {.n_gpu_layers = 0}).report.gpus.at(0).peak_bytes(), 0);
}

TEST(Placement, SplitsLayersByFreeMemory) {
  EXPECT_EQ(plan_on(with_gpus({26, 10})).placement.gpu_layers, (std::vector{24, 8}));
  EXPECT_EQ(plan_on(with_gpus({26, 26}), {.gpu_memory = {9 * kGiB, 25 * kGiB}}).placement.gpu_layers,
            (std::vector{8, 24}));
  EXPECT_EQ(plan_on(with_gpus({26, 10}), {.gpu_memory = {10 * kGiB}}).placement.gpu_layers,
            (std::vector{16, 16}));
  EXPECT_TRUE(says(refusal(with_gpu(24), {.gpu_memory = {kGiB, kGiB}}), {"2 sizes", "one card"}));
}

TEST(States, LimitTheSequencesWhereMemoryIsShort) {
  const Plan large = make_plan(hybrid(), with_gpu(80), {});
  EXPECT_GE(large.max_num_seqs, 64);
  EXPECT_EQ(large.states, 2 * large.max_num_seqs);
  EXPECT_EQ(large.max_model_len, 131072);

  const Plan small = make_plan(hybrid(), with_gpu(24), {});
  EXPECT_EQ(small.max_num_seqs, 8);
  EXPECT_EQ(small.states, 17);
  EXPECT_GT(small.report.kv_tokens, 65536);
  EXPECT_TRUE(
      says(format_table(small.report), {"Recurrent states", "8 requests run at once in place of 256"}));

  const Plan cpu = make_plan(hybrid(), with_ram(64), {});
  EXPECT_LE(cpu.states * cpu.state_bytes, 64 * kGiB / 10);
  EXPECT_GE(cpu.max_num_seqs, 16);
  EXPECT_EQ(plan_on(with_gpu(80)).states, 0);
}

TEST(States, AreManyWhereTheyAreCheapAndFewWhereKvIsAskedFor) {
  EXPECT_GT(make_plan(hybrid(), with_gpu(80), {.max_num_seqs = 1}).states, 64);
  const Plan plan = make_plan(hybrid(), with_gpu(24), {.max_model_len = 100000});
  EXPECT_EQ(plan.placement.cpu_layers, 0);
  EXPECT_EQ(plan.max_num_seqs, 2);
}

TEST(States, AreAsManyAsGiven) {
  EXPECT_EQ(make_plan(hybrid(), with_gpu(80), {.max_num_seqs = 3, .state_snapshots = 2}).states, 5);
  EXPECT_GT(make_plan(hybrid(), with_gpu(24), {.max_num_seqs = 64}).placement.cpu_layers, 0);
  EXPECT_TRUE(says(refusal(with_gpu(24), {.max_num_seqs = 64, .n_gpu_layers = 99}, hybrid()),
                   {"66 recurrent states", "--max-num-seqs"}));
  EXPECT_TRUE(says(refusal(with_ram(32), {.max_num_seqs = 256}, hybrid()), {"258 recurrent states"}));
  EXPECT_TRUE(says(refusal(with_ram(32), {.state_snapshots = 1}, hybrid()), {"--state-snapshots is 1"}));
}

TEST(States, LieBesideLayersWithoutKv) {
  const Plan plan = make_plan(hybrid(), with_gpu(80), {.n_gpu_layers = kLayers - 2});
  EXPECT_EQ(plan.report.verdict(), Verdict::kOk);
  EXPECT_EQ(plan.max_model_len, 131072);
  EXPECT_TRUE(says(describe(plan.report.ram), {"Recurrent states"}));
}

TEST(States, DoNotKeepLayersFromCardsThatHaveRoom) {
  const Plan plan = make_plan(hybrid(), with_gpus({7, 9, 29}), {83816, 19, 4420});
  EXPECT_EQ(plan.placement.cpu_layers, 0);
  EXPECT_TRUE(plan.report.fits_gpus());
}

TEST(States, KeepAModestShareWhenExpertsLeave) {
  const Plan plan = make_plan(hybrid(mixture()), with_gpu(12), {});
  EXPECT_EQ(plan.report.kv_tokens / 1024, 32);
  EXPECT_TRUE(says(format_table(plan.report), {"and 10 recurrent states, so", "Verdict: ok"}));
}

TEST(Plan, SaysWhenItShortensTheContext) {
  const Plan plan = plan_on(with_gpu(24));
  EXPECT_EQ(plan.max_model_len, 57344);
  EXPECT_TRUE(says(format_table(plan.report), {"131,072 tokens would need", "57,344"}));
}

TEST(Plan, FitsDefaultsToGivenSizes) {
  EXPECT_EQ(plan_on(with_ram(128), {.max_num_batched_tokens = 8}).max_num_seqs, 8);
  EXPECT_EQ(plan_on(with_ram(128), {.max_num_batched_tokens = 7}).max_prefill_beside_decodes, 7);
  EXPECT_EQ(plan_on(with_ram(128), {.max_num_seqs = 1000}).max_num_batched_tokens, 1000);
  EXPECT_EQ(plan_on(with_ram(128), {.kv_cache_memory_bytes = 5 * kMiB}).max_model_len, 32);
}

TEST(Plan, RefusesImpossibleSizesWithTheNumbers) {
  const Machine ram = with_ram(128);
  EXPECT_TRUE(says(refusal(with_gpu(24), {.max_model_len = 100000, .n_gpu_layers = 99}),
                   {"--max-model-len", "64,512"}));
  EXPECT_TRUE(says(refusal(ram, {.max_model_len = 200000}), {"200,000", "131,072"}));
  EXPECT_TRUE(says(refusal(with_gpu(24), {.kv_cache_memory_bytes = 8 * kGiB, .n_gpu_layers = 99}),
                   {format_size(8064 * kMiB)}));
  EXPECT_TRUE(says(refusal(ram, {.kv_cache_memory_bytes = 8}), {"one page"}));
  EXPECT_TRUE(says(refusal(ram, {.max_model_len = 33, .kv_cache_memory_bytes = 4 * kMiB}), {"32 tokens"}));
  EXPECT_TRUE(says(refusal(ram, {.max_num_seqs = 9, .max_num_batched_tokens = 8}), {"9 sequences"}));
  EXPECT_TRUE(says(refusal(ram, {.max_num_seqs = 0}), {"--max-num-seqs is 0"}));
  EXPECT_TRUE(says(refusal(ram, {.max_model_len = -1}), {"--max-model-len is -1"}));
  EXPECT_TRUE(says(refusal(with_gpu(8), {.gpu_memory = {256 * kMiB}}), {"does not fit"}));
}

TEST(Plan, NeverChangesAGivenSizeAndAcceptsTheOneItSuggests) {
  std::mt19937 random(1);
  const auto draw = [&](int least, int most) { return std::uniform_int_distribution(least, most)(random); };
  for (int round = 0; round < 300; ++round) {
    Footprint model = draw(0, 1) == 0 ? dense() : mixture();
    const bool is_hybrid = draw(0, 2) == 0;
    if (is_hybrid) model = hybrid(model);
    Machine machine = with_ram(draw(8, 80));
    for (int cards = draw(0, 3); cards > 0; --cards)
      machine.gpus.push_back({.free_bytes = draw(4, 30) * kGiB});
    PlanOptions options{draw(2, 131072), draw(1, is_hybrid ? 32 : 256), draw(256, 8192)};
    const Plan plan = make_plan(model, machine, options);
    const std::vector<int>& layers = plan.placement.gpu_layers;
    ASSERT_EQ(std::accumulate(layers.begin(), layers.end(), plan.placement.cpu_layers), kLayers);
    ASSERT_EQ(plan.max_model_len, options.max_model_len);
    ASSERT_EQ(plan.max_num_seqs, options.max_num_seqs);
    ASSERT_EQ(plan.max_num_batched_tokens, options.max_num_batched_tokens);
    ASSERT_GE(plan.report.kv_tokens, plan.max_model_len);
    ASSERT_GE(plan.states, is_hybrid ? plan.max_num_seqs + 2 : 0);
    ASSERT_TRUE(plan.report.fits_gpus());
    if (plan.report.verdict() != Verdict::kOk || plan.report.max_kv_bytes == 0) continue;

    options.max_model_len.reset();
    options.kv_cache_memory_bytes = plan.report.max_kv_bytes;
    const Plan largest = make_plan(model, machine, options);
    ASSERT_EQ(largest.kv_bytes, plan.report.max_kv_bytes);
    ASSERT_EQ(largest.report.verdict(), Verdict::kOk)
        << format_table(plan.report) << format_table(largest.report);
  }
}

TEST(PlanWindows, AModelWithOnlyWindowsNeedsOneWindowForAnyContext) {
  const Footprint model = windowed(128, 0);
  const Plan plan =
      make_plan(model, with_ram(64), {.max_model_len = 8192, .kv_cache_memory_bytes = 9 * 2 * kMiB});
  EXPECT_EQ(plan.kv_pages, 0);
  EXPECT_EQ(plan.window_pages, 9);
  EXPECT_EQ(plan.max_model_len, 8192);
  EXPECT_EQ(plan.report.kv_tokens, 8192);
  EXPECT_EQ(make_plan(model, with_ram(64), {.kv_cache_memory_bytes = 8 * 2 * kMiB}).max_model_len, 128);
  EXPECT_THROW(make_plan(model, with_ram(64), {.max_model_len = 8192, .kv_cache_memory_bytes = 8 * 2 * kMiB}),
               Error);
}

TEST(PlanWindows, WindowLayersLetACardHoldAContextThatFullAttentionWouldNot) {
  EXPECT_LT(plan_on(with_gpu(24)).max_model_len, 131072 / 2);
  const Plan plan = make_plan(windowed(1024, 8), with_gpu(24), {});
  EXPECT_EQ(plan.max_model_len, 131072);
  EXPECT_EQ(plan.placement.cpu_layers, 0);
  EXPECT_LT(plan.window_pages, plan.kv_pages / 4);
}

TEST(PlanWindows, EveryMixOfLayersGetsPoolsThatHoldOneSequenceAndFitTheirMemory) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    SCOPED_TRACE(round);
    const int window = 1 + static_cast<int>(random() % 5000);
    const Footprint model =
        windowed(window, std::array{0, 2, 8}[random() % 3], random() % 2 ? dense() : hybrid());
    PlanOptions options{.cache_ram_bytes = (1 + random() % 8) * kGiB};
    if (random() % 2) options.max_model_len = 2 + static_cast<int>(random() % 30'000);
    if (random() % 2) options.max_num_seqs = 1 + static_cast<int>(random() % 8);
    const Plan plan = make_plan(model, random() % 3 ? with_gpu(12 + random() % 40) : with_ram(64), options);

    const int context_pages = divide_up(plan.max_model_len, kPageTokens);
    EXPECT_EQ(plan.max_model_len, options.max_model_len.value_or(plan.max_model_len));
    EXPECT_GE(plan.kv_pages, model.page_bytes > 0 ? context_pages : 0);
    EXPECT_GE(plan.window_pages, std::min(context_pages, pages_of_window(window)));
    EXPECT_EQ(plan.kv_bytes, plan.kv_pages * model.page_bytes + plan.window_pages * model.window_page_bytes);
    EXPECT_NE(plan.report.verdict(), Verdict::kRefuse);
    EXPECT_TRUE(plan.report.fits_gpus());
    EXPECT_LE(plan.cache_ram_bytes, *options.cache_ram_bytes);
    for (const EntryKind kind : kEntryKinds) {
      EXPECT_EQ(plan.cache_ram_entries[kind] > 0, plan.entry_bytes()[kind] > 0);
    }
  }
}

TEST(PlanWindows, AModelWithoutStateGetsNoCache) {
  Footprint model = dense();
  model.page_bytes = 0;
  model.needs = [plain = model.needs](const Plan& plan) {
    ModelNeeds all = plain(plan);
    all.ram.page_bytes = all.gpus.front().page_bytes = 0;
    return all;
  };
  const Plan plan = make_plan(model, with_gpu(24), {.cache_disk_bytes = kGiB});
  EXPECT_EQ(plan.kv_pages + plan.window_pages + plan.kv_bytes + plan.cache_ram_bytes, 0);
  EXPECT_EQ(plan.max_model_len, plan.max_num_batched_tokens);  // It reads each text in one step.
}

}  // namespace
}  // namespace stoker
