#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "device/device.h"
#include "execute/sampler.h"
#include "execute/step_input.h"
#include "execute/transformer.h"
#include "model/spec.h"
#include "step/executor.h"

namespace stoker {

// Runs a whole model on one device. If that is asynchronous, steps that only decode replay a recording.
class DeviceExecutor final : public Executor {
 public:
  // What the constructor allocates on the device, other than weights and pages.
  static size_t working_bytes(const ModelSpec& spec, const DeviceSizes& device, const StepLimits& limits);

  DeviceExecutor(const ModelSpec& spec, std::unique_ptr<Device> device, const StepLimits& limits,
                 KvType kv_type);

  Device& device() { return *device_; }
  std::vector<PageRegion> page_regions() const { return transformer_.page_regions(); }

  const StepLimits& limits() const override { return limits_; }
  bool is_asynchronous() const override { return device_->is_asynchronous(); }
  void run_layers(const Step& step) override;
  void sample(std::span<const Draw> draws) override { sampler_.queue(logits_, draws); }
  StepResult collect() override { return sampler_.collect(); }

 private:
  struct RecordedStep {
    std::unique_ptr<Recording> recording;
    Sums logits;
  };

  void replay(const Step& step);

  std::unique_ptr<Device> device_;  // First, so that it outlives its memory.
  StepLimits limits_;
  Transformer transformer_;
  StepUploader uploader_;
  Sampler sampler_;
  std::map<int, RecordedStep> recorded_;  // By rows, each made when it is first needed.
  Sums logits_;                           // Of the last step.
};

}  // namespace stoker
