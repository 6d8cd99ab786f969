#include "tune/search/evidence.h"

#include <algorithm>
#include <cmath>

namespace stoker::tune {
namespace {

struct LogSums {
  double starts = 0;
  double count = 0;
  double sum = 0;
  double squares = 0;

  void add(const Trial& trial, Measure measure) {
    const auto found = trial.samples.find(measure);
    if (!trial.measured() || found == trial.samples.end()) return;
    ++starts;
    for (const double sample : found->second) {
      ++count;
      sum += std::log(sample);
      squares += std::pow(std::log(sample), 2);
    }
  }

  double squared_deviations() const { return count > 0 ? std::max(0.0, squares - sum * sum / count) : 0; }
};

LogSums log_sums(const Evidence& evidence, Measure measure) {
  LogSums sums;
  for (const Trial* trial : evidence) sums.add(*trial, measure);
  return sums;
}

}  // namespace

std::optional<double> figure_of(const Evidence& evidence, Measure measure) {
  const LogSums sums = log_sums(evidence, measure);
  return sums.count > 0 ? std::optional(std::exp(sums.sum / sums.count)) : std::nullopt;
}

Memory peak_memory_of(const Evidence& evidence) {
  Memory peak;
  for (const Trial* trial : evidence) {
    const std::vector<uint64_t>& cards = trial->memory.gpu_bytes;
    peak.ram_bytes = std::max(peak.ram_bytes, trial->memory.ram_bytes);
    peak.gpu_bytes.resize(std::max(peak.gpu_bytes.size(), cards.size()));
    for (size_t i = 0; i < cards.size(); ++i) peak.gpu_bytes[i] = std::max(peak.gpu_bytes[i], cards[i]);
  }
  return peak;
}

Noise::Noise(const Evidence& all_trials) {
  for (const Measure measure : kMeasures) parts_[measure] = estimate(all_trials, measure);
}

// An analysis of variance, with starts nested in settings.
Noise::Parts Noise::estimate(const Evidence& all_trials, Measure measure) {
  std::map<std::string, LogSums> by_settings;
  double within = 0;
  Parts parts;
  for (const Trial* trial : all_trials) {
    const LogSums own = log_sums({trial}, measure);
    within += own.squared_deviations();
    parts.freedom += own.count - own.starts;
    by_settings[describe_change({}, trial->settings)].add(*trial, measure);
  }
  double between = -within;
  double restarts = 0;
  double their_samples = 0;
  for (const auto& [name, sums] : by_settings) {
    between += sums.squared_deviations();
    if (sums.starts < 2) continue;
    restarts += sums.starts - 1;
    their_samples += sums.count - sums.count / sums.starts;
  }
  if (parts.freedom > 0) parts.per_sample = within / parts.freedom;
  if (restarts > 0) parts.per_start = std::max(0.0, (between - restarts * parts.per_sample) / their_samples);
  parts.freedom += restarts;
  return parts;
}

std::optional<bench::Ratio> Noise::ratio(const Evidence& above, const Evidence& below,
                                         Measure measure) const {
  const LogSums top = log_sums(above, measure);
  const LogSums bottom = log_sums(below, measure);
  if (top.count == 0 || bottom.count == 0) return std::nullopt;
  bench::Ratio ratio{.value = std::exp(top.sum / top.count - bottom.sum / bottom.count)};
  const Parts& parts = parts_.at(measure);
  const double variance = parts.per_sample * (1 / top.count + 1 / bottom.count) +
                          parts.per_start * (1 / top.starts + 1 / bottom.starts);
  if (parts.freedom > 0) ratio.interval = bench::interval_around(ratio.value, {variance, parts.freedom});
  return ratio;
}

std::optional<double> Noise::per_sample(Measure measure) const {
  const Parts& parts = parts_.at(measure);
  return parts.freedom > 0 ? std::optional(std::sqrt(parts.per_sample + parts.per_start)) : std::nullopt;
}

}  // namespace stoker::tune
