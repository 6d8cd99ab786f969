#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/worker_pool.h"
#include "runner/device_executor.h"

namespace stoker {

// Tensor parallelism: runs each step on several devices at once. Each rank is an executor of its own part of
// the model, and all end a step with the same tokens. A rank needs a thread to itself, since a thread that
// has filled one device's queue would wait for work that it has yet to give the others.
class ParallelExecutor final : public Executor {
 public:
  // One device for each of the specs, which `split_model` has made. They load side by side.
  ParallelExecutor(std::span<const ModelSpec> specs, std::vector<std::unique_ptr<Device>> devices,
                   const StepLimits& limits, const RunnerOptions& options);

  // Each keeps its own part of every page and recurrent state.
  std::span<const std::unique_ptr<DeviceExecutor>> ranks() const { return ranks_; }

  const StepLimits& limits() const override { return ranks_.front()->limits(); }
  bool is_asynchronous() const override { return ranks_.front()->is_asynchronous(); }
  void run_layers(const Step& step) override;
  void sample(std::span<const SampleRequest> samples) override;
  StepResult collect() override;
  void check_device() override;

 private:
  // Returns once `work` has ended for all ranks, and throws what the first to fail threw.
  void on_all_ranks(const std::function<void(int rank)>& work);

  std::vector<std::unique_ptr<DeviceExecutor>> ranks_;
  std::deque<WorkerPool> threads_;  // Rank 0 runs on the caller's.
};

}  // namespace stoker
