#include "execute/device_executor.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"

namespace stoker {
namespace {

// Few enough sizes to keep a recording of each, and close enough that padding costs little.
int recorded_rows(int rows) {
  if (rows <= 16) return static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)));
  return round_up(rows, rows <= 128 ? 8 : 16);
}

}  // namespace

size_t DeviceExecutor::working_bytes(const ModelSpec& spec, const DeviceSizes& device,
                                     const StepLimits& limits) {
  return Transformer::working_bytes(spec, device, limits) + StepUploader::device_bytes(limits) +
         Sampler::device_bytes(limits);
}

DeviceExecutor::DeviceExecutor(const ModelSpec& spec, std::unique_ptr<Device> device,
                               const StepLimits& limits, KvType kv_type)
    : device_(std::move(device)),
      limits_(limits),
      transformer_(spec, *device_, limits, kv_type),
      uploader_(*device_, limits),
      sampler_(*device_, limits) {}

void DeviceExecutor::run_layers(const Step& step) {
  const StepShape shape = exact_shape(step);
  if (is_asynchronous() && shape.most_rows == 1) {
    replay(step);
  } else {
    logits_ = transformer_.run(shape, uploader_.upload(step, shape), sampler_.last_tokens());
  }
}

void DeviceExecutor::replay(const Step& step) {
  const int rows = std::min(recorded_rows(static_cast<int>(step.chunks.size())), limits_.sequences);
  const StepShape shape = padded_shape(rows);
  const StepArrays input = uploader_.upload(step, shape);
  RecordedStep& recorded = recorded_[rows];
  if (!recorded.recording) {
    recorded.recording =
        device_->record([&] { recorded.logits = transformer_.run(shape, input, sampler_.last_tokens()); });
  }
  recorded.recording->replay();
  logits_ = recorded.logits;
}

}  // namespace stoker
