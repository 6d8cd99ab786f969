#include "runner/hidden_states.h"

#include <algorithm>
#include <functional>

namespace stoker {
namespace {

// Row by row, so that the floats stay in the processor's cache.
std::vector<float> mean_of_rows(DType type, const std::byte* stored, int rows, int width) {
  std::vector<double> sums(width);
  std::vector<float> row(width);
  for (int index = 0; index < rows; ++index, stored += stored_bytes(type, width)) {
    decode(type, stored, row);
    std::ranges::transform(sums, row, sums.begin(), std::plus());
  }
  for (double& sum : sums) sum /= rows;
  return {sums.begin(), sums.end()};
}

}  // namespace

HiddenStates::HiddenStates(const Step& step, Activations rows) : rows_(rows) {
  for (const Chunk& chunk : step.chunks) {
    if (chunk.want == Want::kTokens) {
      sampled_rows_ += chunk.samples;
      continue;
    }
    wishes_.push_back({chunk.want, chunk.samples});
    wanted_rows_ += chunk.samples;
  }
}

void HiddenStates::queue_download(Device& device, std::byte* staging) const {
  const size_t bytes = row_bytes(device);
  const std::byte* first = static_cast<const std::byte*>(rows_.data) + sampled_rows_ * bytes;
  device.download(staging, first, wanted_rows_ * bytes);
}

std::vector<std::vector<float>> HiddenStates::read(const Device& device, const std::byte* staging) const {
  const DType type = device.activation_type();
  std::vector<std::vector<float>> results;
  for (const auto [want, rows] : wishes_) {
    std::vector<float>& numbers = results.emplace_back();
    if (rows == 0) continue;
    if (want == Want::kPooled) {
      numbers = mean_of_rows(type, staging, rows, rows_.columns);
    } else {
      numbers.resize(static_cast<size_t>(rows) * rows_.columns);
      decode(type, staging, numbers);
    }
    staging += rows * row_bytes(device);
  }
  return results;
}

}  // namespace stoker
