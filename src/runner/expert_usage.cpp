#include "runner/expert_usage.h"

#include <algorithm>
#include <functional>

namespace stoker {
namespace {

// Counts halve in about six reviews.
constexpr float kKeptPerReview = 0.9F;

// Copying an expert takes as long as the CPU needs to use it about twice. The factor keeps two experts of
// equal merit from trading places by chance.
constexpr float kLeastGain = 2;
constexpr float kLeastFactor = 2;

}  // namespace

void ExpertUsage::count(std::span<const ExpertChoice> choices, float weight) {
  for (const ExpertChoice& choice : choices) uses_[choice.expert] += weight;
}

std::vector<ExpertUsage::Swap> ExpertUsage::review(std::span<const ExpertWeights> on_device) {
  std::vector<int> held;
  std::vector<int> absent;
  for (int expert = 0; expert < std::ssize(uses_); ++expert) {
    (on_device[expert].gate ? held : absent).push_back(expert);
  }
  const auto uses = [&](int expert) { return uses_[expert]; };
  std::ranges::sort(held, std::less{}, uses);
  std::ranges::sort(absent, std::greater{}, uses);

  std::vector<Swap> swaps;
  for (size_t i = 0; i < std::min(held.size(), absent.size()); ++i) {
    if (uses(absent[i]) < kLeastFactor * uses(held[i]) + kLeastGain) break;
    swaps.push_back({held[i], absent[i], uses(absent[i]) - uses(held[i])});
  }
  for (float& count : uses_) count *= kKeptPerReview;
  return swaps;
}

}  // namespace stoker
