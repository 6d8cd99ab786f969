#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/device.h"
#include "models/spec.h"
#include "runner/draft_head.h"
#include "runner/hidden_states.h"
#include "runner/pipeline_stage.h"
#include "runner/relay.h"
#include "runner/sampler.h"
#include "state/tiers/page_pools.h"
#include "step/executor.h"

namespace stoker {

struct Assignment {
  std::unique_ptr<Device> device;
  Shard shard;
  std::unique_ptr<Collective> collective = nullptr;  // For a rank, whose spec has been split.
};

// Runs a model on one device, or on several in turn, which send the residual streams on through RAM. A step
// that needs no token from the one before, as a prompt's next chunk, starts on the first card while that one
// is on the next.
class DeviceExecutor final : public Executor {
 public:
  // What the constructor allocates on a shard's device, other than weights and pools of state.
  static size_t working_bytes(const DeclaredShard& shard, const DeviceSizes& device,
                              const StepLimits& limits);

  // The shards cover the layers in order. The spec's checkpoint must outlive this.
  DeviceExecutor(const ModelSpec& spec, std::vector<Assignment> assignments, const StepLimits& limits,
                 const RunnerOptions& options);

  PagePools page_pools() const { return pools_of(&ShardMemory::pages); }
  PagePools window_pools() const { return pools_of(&ShardMemory::window_pages); }
  PagePools state_pools() const { return pools_of(&ShardMemory::states); }
  PipelineStage& first_stage() { return *stages_.front(); }
  DraftHead& draft_head() { return draft_head_.value(); }

  // For a model that runs from its mapped files. Once they have changed, no step starts or gives a result.
  void fail_when_files_change(std::shared_ptr<const FileWatch> watch) { file_watch_ = std::move(watch); }

  const StepLimits& limits() const override { return limits_; }
  bool is_asynchronous() const override;
  void run_layers(const Step& step) override;
  void sample(std::span<const SampleRequest> samples) override;
  StepResult collect() override;
  void check_device() override;

 private:
  PagePools pools_of(const ShardMemory::Pool& (ShardMemory::*pool_of)() const) const;
  void connect_stages();
  const TokenId* first_stage_tokens(bool are_needed);
  void embed_for_head(const TokenId* tokens, int count);
  void check_files() const;

  StepLimits limits_;
  std::vector<std::unique_ptr<PipelineStage>> stages_;
  std::vector<std::unique_ptr<Fence>> probes_;  // One for each stage.
  Sampler sampler_;
  std::optional<DraftHead> draft_head_;
  // On the first of several stages, which has the embedding: a copy of the token table, and after it a list
  // of tokens for a draft head.
  Buffer relayed_tokens_;
  std::vector<Relay> onward_;                    // From each stage to the next.
  std::optional<Relay> tokens_back_;             // From the last to the first.
  std::optional<Relay> embeddings_onward_;       // From the first to the last, for a draft head.
  std::shared_ptr<const FileWatch> file_watch_;  // May be null.
  // Of the step last given to `run_layers`.
  std::optional<Streams> result_;
  bool is_repair_ = false;
  bool has_sampled_ = false;
  HiddenStates hidden_;
  HiddenStates arriving_;  // Of the step last given to `sample`.
  Buffer hidden_staging_;  // Made at the first need, which a model that only generates never has.
};

}  // namespace stoker
