#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "device/device.h"
#include "execute/sampler.h"
#include "execute/station.h"
#include "execute/tiers/page_pools.h"
#include "model/spec.h"
#include "step/executor.h"

namespace stoker {

struct Assignment {
  std::unique_ptr<Device> device;
  Share share;
};

// Runs a model on one device, or on several in turn, which hand the residual stream on through RAM.
class DeviceExecutor final : public Executor {
 public:
  // What the constructor allocates on a share's device, other than weights and pages.
  static size_t working_bytes(const ModelSpec& spec, const DeviceSizes& device, const Share& share,
                              const StepLimits& limits);

  // The shares cover the layers in order. The spec must outlive this.
  DeviceExecutor(const ModelSpec& spec, std::vector<Assignment> assignments, const StepLimits& limits,
                 const TransformerOptions& options);

  PagePools page_pools() const { return pools_of(&Transformer::page_regions); }
  PagePools state_pools() const {
    return pools_of(&Transformer::state_regions);
  }  // A state counts as a page.
  Station& first_station() { return *stations_.front(); }

  const StepLimits& limits() const override { return limits_; }
  bool is_asynchronous() const override {
    return stations_.size() == 1 && stations_.front()->is_asynchronous();
  }
  void run_layers(const Step& step) override;
  void sample(std::span<const Draw> draws) override { sampler_.queue(logits_, draws); }
  StepResult collect() override { return sampler_.collect(); }

 private:
  PagePools pools_of(std::vector<PageRegion> (Transformer::*regions_of)() const) const;
  void hand_on(Station& from, Station& to, int rows);

  StepLimits limits_;
  std::vector<std::unique_ptr<Station>> stations_;
  Sampler sampler_;
  Sums logits_;  // Of the last step.
  std::vector<float> relay_;
};

}  // namespace stoker
