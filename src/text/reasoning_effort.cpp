#include "text/reasoning_effort.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include <fmt/core.h>

namespace stoker {
namespace {

constexpr auto kEffortsByRank =
    std::to_array<std::string_view>({"none", "minimal", "low", "medium", "high", "xhigh", "max"});
constexpr int kRankOfNone = 0;
constexpr int kRankOfLow = 2;

bool quotes(std::string_view source, std::string_view word) {
  return source.find(fmt::format("'{}'", word)) != std::string_view::npos ||
         source.find(fmt::format("\"{}\"", word)) != std::string_view::npos;
}

}  // namespace

// A template either refuses a level that it does not know, or treats it like nonsense. Its default level
// then renders like nonsense too, but is spelled out in the source.
EffortLevels::EffortLevels(std::string_view template_source, const TrialRender& render)
    : has_off_switch_(template_source.find("enable_thinking") != std::string_view::npos) {
  const auto shows = [&](std::string_view text) {
    return template_source.find(text) != std::string_view::npos;
  };
  if (!shows("reasoning_effort") && !shows("reasoning_strength")) return;
  // Templates with channels print any level as it is. Their models have learnt these three.
  if (shows("<|message|>")) {
    ranks_ = {kRankOfLow, kRankOfLow + 1, kRankOfLow + 2};
    return;
  }
  const std::optional<std::string> with_nonsense = render("nonsense");
  for (int rank = 0; rank < std::ssize(kEffortsByRank); ++rank) {
    const std::string_view level = kEffortsByRank.at(rank);
    const std::optional<std::string> text = render(level);
    const bool has_effect = text != with_nonsense && rank != kRankOfNone;
    if (text && (has_effect || quotes(template_source, level))) ranks_.push_back(rank);
  }
}

std::string_view EffortLevels::nearest(std::string_view asked) const {
  const int wanted = static_cast<int>(std::ranges::find(kEffortsByRank, asked) - kEffortsByRank.begin());
  if (wanted == std::ssize(kEffortsByRank) || std::ranges::binary_search(ranks_, wanted)) return asked;
  if (wanted == kRankOfNone && (has_off_switch_ || ranks_.empty())) return {};

  std::optional<int> best;
  for (const int rank : ranks_) {
    if (rank == kRankOfNone) continue;  // Little thinking is still thinking.
    if (!best || std::abs(rank - wanted) <= std::abs(*best - wanted)) best = rank;
  }
  return best ? kEffortsByRank.at(*best) : asked;
}

}  // namespace stoker
