#include "runner/parallel_executor.h"

#include <algorithm>
#include <exception>
#include <future>
#include <mutex>

#include "runner/tensor_split.h"

namespace stoker {
namespace {

// The ranks read the same weights at about the same time.
class SharedSource final : public WeightSource {
 public:
  explicit SharedSource(std::shared_ptr<WeightSource> source) : source_(std::move(source)) {}

  void await(std::span<const Weight> weights) override {
    const std::scoped_lock lock(mutex_);
    source_->await(weights);
  }
  void stop() override { source_->stop(); }

 private:
  std::shared_ptr<WeightSource> source_;
  std::mutex mutex_;
};

}  // namespace

ParallelExecutor::ParallelExecutor(std::span<const ModelSpec> specs,
                                   std::vector<std::unique_ptr<Device>> devices, const StepLimits& limits,
                                   const RunnerOptions& options)
    : ranks_(specs.size()) {
  while (threads_.size() + 1 < ranks_.size()) threads_.emplace_back(1);
  std::vector<Device*> group(devices.size());
  std::ranges::transform(devices, group.begin(), [](const auto& device) { return device.get(); });
  Collectives collectives =
      group.front()->connect(group, collective_limits(specs.front(), limits, static_cast<int>(specs.size())));

  RunnerOptions shared = options;
  if (options.start.source) shared.start.source = std::make_shared<SharedSource>(options.start.source);
  on_all_ranks([&](int rank) {
    RunnerOptions own = shared;
    if (rank > 0) own.start.on_phase_end = nullptr;
    std::vector<Assignment> whole;
    whole.push_back({std::move(devices[rank]), whole_model(specs[rank]), std::move(collectives[rank])});
    ranks_[rank] = std::make_unique<DeviceExecutor>(specs[rank], std::move(whole), limits, own);
  });
}

void ParallelExecutor::run_layers(const Step& step) {
  on_all_ranks([&](int rank) { ranks_[rank]->run_layers(step); });
}

void ParallelExecutor::sample(std::span<const SampleRequest> samples) {
  on_all_ranks([&](int rank) { ranks_[rank]->sample(samples); });
}

StepResult ParallelExecutor::collect() {
  std::vector<StepResult> results(ranks_.size());
  on_all_ranks([&](int rank) { results[rank] = ranks_[rank]->collect(); });
  return std::move(results.front());
}

void ParallelExecutor::check_device() {
  on_all_ranks([&](int rank) { ranks_[rank]->check_device(); });
}

void ParallelExecutor::on_all_ranks(const std::function<void(int rank)>& work) {
  std::once_flag first_failure;
  std::exception_ptr failure;
  const auto run = [&](int rank) {
    try {
      work(rank);
    } catch (const std::exception& error) {
      std::call_once(first_failure, [&] { failure = std::current_exception(); });
      if (ranks_[rank]) ranks_[rank]->first_stage().collective()->abandon(error.what());
    }
  };
  std::vector<std::future<void>> ends;
  for (int rank = 1; rank < std::ssize(ranks_); ++rank) {
    const auto task = std::make_shared<std::packaged_task<void(int)>>(run);
    ends.push_back(task->get_future());
    threads_[rank - 1].run([task, rank] { (*task)(rank); });
  }
  run(0);
  for (std::future<void>& end : ends) end.get();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace stoker
