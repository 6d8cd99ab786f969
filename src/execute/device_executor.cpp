#include "execute/device_executor.h"

#include <utility>

namespace stoker {
namespace {

std::vector<std::unique_ptr<Station>> make_stations(const ModelSpec& spec,
                                                    std::vector<Assignment> assignments,
                                                    const StepLimits& limits,
                                                    const TransformerOptions& options) {
  std::vector<std::unique_ptr<Station>> stations;
  stations.reserve(assignments.size());
  for (auto& [device, share] : assignments) {
    stations.push_back(std::make_unique<Station>(spec, std::move(device), share, limits, options));
  }
  return stations;
}

}  // namespace

size_t DeviceExecutor::working_bytes(const ModelSpec& spec, const DeviceSizes& device, const Share& share,
                                     const StepLimits& limits) {
  const bool samples = share.layers.end() == std::ssize(spec.layers);
  return Station::working_bytes(spec, device, share, limits) + (samples ? Sampler::device_bytes(limits) : 0);
}

DeviceExecutor::DeviceExecutor(const ModelSpec& spec, std::vector<Assignment> assignments,
                               const StepLimits& limits, const TransformerOptions& options)
    : limits_(limits),
      stations_(make_stations(spec, std::move(assignments), limits, options)),
      sampler_(stations_.back()->device(), limits) {}

PagePools DeviceExecutor::pools_of(std::vector<PageRegion> (Transformer::*regions_of)() const) const {
  PagePools pools;
  for (const auto& station : stations_) {
    std::vector<PageRegion> regions = (station->transformer().*regions_of)();
    if (!regions.empty()) pools.add(station->device(), std::move(regions));
  }
  return pools;
}

void DeviceExecutor::run_layers(const Step& step) {
  for (size_t i = 0; i < stations_.size(); ++i) {
    if (i > 0) hand_on(*stations_[i - 1], *stations_[i], exact_shape(step).rows);
    logits_ = stations_[i]->run(step, sampler_.last_tokens());
  }
}

void DeviceExecutor::hand_on(Station& from, Station& to, int rows) {
  const View<float> residual = from.transformer().residual({0, rows});
  relay_.resize(static_cast<size_t>(rows) * residual.columns);
  const size_t bytes = std::span(relay_).size_bytes();
  from.device().download(relay_.data(), residual.data, bytes);
  to.device().upload(to.transformer().residual({0, rows}).data, relay_.data(), bytes);
}

}  // namespace stoker
