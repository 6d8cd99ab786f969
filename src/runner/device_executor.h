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
#include "runner/sampler.h"
#include "state/tiers/page_pools.h"
#include "step/executor.h"

namespace stoker {

struct Assignment {
  std::unique_ptr<Device> device;
  Shard shard;
  std::unique_ptr<Collective> collective = nullptr;  // For a rank, whose spec has been split.
};

// Runs a model on one device, or on several in turn, which send the residual streams on through RAM.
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
  bool is_asynchronous() const override { return stages_.size() == 1 && stages_.front()->is_asynchronous(); }
  void run_layers(const Step& step) override;
  void sample(std::span<const SampleRequest> samples) override;
  StepResult collect() override;
  void check_device() override;

 private:
  PagePools pools_of(const ShardMemory::Pool& (ShardMemory::*pool_of)() const) const;
  const TokenId* first_stage_tokens();
  void embed_for_head(const TokenId* tokens, int count);
  void relay(Device& from, const void* source, Device& to, void* destination, size_t bytes);
  void send(const Streams& sent, PipelineStage& from, PipelineStage& to);
  void check_files() const;

  StepLimits limits_;
  std::vector<std::unique_ptr<PipelineStage>> stages_;
  std::vector<std::unique_ptr<Fence>> probes_;  // One for each stage.
  Sampler sampler_;
  std::optional<DraftHead> draft_head_;
  // On the first of several stages, which has the embedding that a draft head needs: a copy of the token
  // table, and a list of tokens after it.
  Buffer relayed_tokens_;
  std::vector<std::byte> relay_;
  std::shared_ptr<const FileWatch> file_watch_;  // May be null.
  // Of the step last given to `run_layers`.
  std::optional<Streams> result_;
  bool is_repair_ = false;
  HiddenStates hidden_;
  HiddenStates arriving_;  // Of the step last given to `sample`.
  Buffer hidden_staging_;  // Made at the first need, which a model that only generates never has.
};

}  // namespace stoker
