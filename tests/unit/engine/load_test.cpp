#include "engine/load.h"

#include <array>

#include <gtest/gtest.h>

#include "engine/deferred_device.h"
#include "engine/random_model.h"

namespace stoker {
namespace {

// Of token 0, after a short prompt.
float score_after_a_prompt(const LoadedModel& loaded) {
  const std::array<TokenId, 5> tokens{3, 1, 4, 1, 5};
  const std::array<PageId, 1> pages{};
  const std::array samples{SampleRequest{.top_logprobs = 0}};
  loaded.executor->run_layers(
      {{Chunk{.tokens = tokens, .pages = pages, .samples = 1, .window_pages = pages}}});
  loaded.executor->sample(samples);
  return loaded.executor->collect().tokens.at(0).logprob;
}

TEST(LoadModel, EveryPlacementScoresAlikeAndAllocatesWhatThePlanSays) {
  const RandomModel random(/*expert_layers=*/2);
  const float expected = score_after_a_prompt(load_model(random.spec(), cpu_only(), {}));
  const std::vector<PlanOptions> placements{{},
                                            {.n_gpu_layers = 0},
                                            {.n_gpu_layers = 1},
                                            {.n_gpu_layers = 3, .cpu_moe = true},
                                            {.n_cpu_moe = 3},
                                            {.split_mode = SplitMode::kTensor},
                                            {.n_cpu_moe = 3, .load_mode = LoadMode::kMmap}};
  for (PlanOptions options : placements) {
    options.max_num_seqs = options.max_num_batched_tokens = 16;
    options.kv_cache_memory_bytes = kMiB;
    options.cache_ram_bytes = 0;
    for (const int cards : {1, 2}) {
      DeviceProbe probe;
      const LoadedModel loaded = load_model(random.spec(), deferred_gpus(probe, cards), options);
      SCOPED_TRACE(format_table(loaded.plan.report));
      EXPECT_NEAR(score_after_a_prompt(loaded), expected, 1e-4);
      EXPECT_EQ(loaded.plan.placement.splits_tensors(), cards > 1 && options.split_mode);
      uint64_t planned = 0;
      for (const MemoryUse& gpu : loaded.plan.report.gpus) planned += gpu.least_bytes();
      EXPECT_EQ(probe.allocated_bytes, planned);
    }
  }
}

TEST(LoadModel, MlpsLeaveACardThatIsAByteShort) {
  const RandomModel random(/*expert_layers=*/0, /*dense_layers=*/4);
  PlanOptions options{
      .max_num_seqs = 4, .max_num_batched_tokens = 16, .kv_cache_memory_bytes = kMiB, .cache_ram_bytes = 0};
  DeviceProbe unseen;
  const LoadedModel whole = load_model(random.spec(), deferred_gpus(unseen), options);
  options.gpu_memory = {whole.plan.report.gpus.front().peak_bytes() - 1};
  DeviceProbe probe;
  const LoadedModel loaded = load_model(random.spec(), deferred_gpus(probe), options);
  EXPECT_EQ(loaded.plan.placement.cpu_layers, 0);
  EXPECT_EQ(loaded.plan.placement.ram_mlp_count(), 2);  // One makes room to stream the others.
  EXPECT_NEAR(score_after_a_prompt(loaded), score_after_a_prompt(whole), 1e-4);
  EXPECT_EQ(probe.allocated_bytes, loaded.plan.report.gpus.front().least_bytes());
}

}  // namespace
}  // namespace stoker
