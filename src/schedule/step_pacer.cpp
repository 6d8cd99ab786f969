#include "schedule/step_pacer.h"

#include <algorithm>
#include <bit>

namespace stoker {
namespace {

// The gap between two tokens of a stream that is aimed at. It leaves room for error below 80 ms.
constexpr Seconds kSmoothGap{0.065};

// On a slow device the gap is longer: at least this many decode steps, which slows a prompt by a fifth.
constexpr int kLeastGapInDecodes = 6;

// On a fast one it is shorter, since a longer one would gain a prompt next to nothing.
constexpr int kMostGapInDecodes = 20;
constexpr Seconds kLeastGap{0.005};

constexpr int kUnmeasuredShare = 256;
constexpr unsigned kShortContext = 2048;  // Up to here attention is a small part of a prompt's cost.

// The time of decodes changes with their number and length, and only a step without prompts shows it.
constexpr int kTurnsBetweenMeasurements = 16;

// Products work in tiles of rows, and a tile that is begun costs as much as a full one.
int round_down_to_tiles(int rows) {
  const int tile = rows >= 256 ? 128 : 16;
  return rows / tile * tile;
}

int context_class(int context, int classes) {
  return std::min(static_cast<int>(std::bit_width(context / kShortContext)), classes - 1);
}

}  // namespace

StepLoad StepLoad::of(const Step& step) {
  StepLoad load;
  for (const Chunk& chunk : step.chunks) {
    if (chunk.rows() == chunk.tentative + 1) {
      load.decode_rows += chunk.rows();
      load.guesses += chunk.tentative;
      load.head_passes = std::max(load.head_passes, chunk.head_guesses());
    } else {
      load.prompt_rows += chunk.rows();
      load.context = std::max(load.context, chunk.start);
    }
  }
  return load;
}

StepPacer::StepPacer(PromptShare bounds) : bounds_{std::min(bounds.least, bounds.most), bounds.most} {}

void StepPacer::note(const StepLoad& load, Seconds took) {
  if (load.prompt_rows == 0) {
    decode_times_ = {decode_times_[1], took};
    turns_since_decode_only_ = 0;
    return;
  }
  // Where even the least share takes several gaps, streams get one step of their own for each.
  if (load.decode_rows > 0 && load.prompt_rows <= bounds_.least) {
    decode_only_turns_ = std::max(static_cast<int>(took / bearable_gap()) - 1, 0);
  }
  if (2 * load.prompt_rows < bounds_.least) return;  // Such a step shows only its fixed costs.

  // The decodes' time may date from a crowd that has left, and would then make a short prompt seem free. So
  // they get no more of any step than they have of one that fills the gap.
  const Seconds each = (took - std::min(decode_time(), took / kLeastGapInDecodes)) / load.prompt_rows;
  std::optional<Seconds>& known = token_times_[context_class(load.context, kContextClasses)];
  // Small steps cost more for each token. So one that was quick enough is no reason to shrink the share.
  known = known && took <= bearable_gap() ? std::min(*known, each) : each;
}

int StepPacer::prompt_share(int decode_rows, int context) const {
  const std::optional<Seconds> each = token_time(context);
  if (!each) return std::clamp(kUnmeasuredShare, bounds_.least, bounds_.most);
  const Seconds room = bearable_gap() - decode_time();
  if (*each * bounds_.most <= room) return bounds_.most;
  const int rows = round_down_to_tiles(decode_rows + static_cast<int>(room / *each));
  return std::clamp(rows - decode_rows, bounds_.least, bounds_.most);
}

bool StepPacer::take_decode_only_turn(int share) {
  const bool needs_measurement =
      share < bounds_.most && ++turns_since_decode_only_ > kTurnsBetweenMeasurements;
  if (decode_only_turns_ == 0 && !needs_measurement) return false;
  decode_only_turns_ = std::max(decode_only_turns_ - 1, 0);
  turns_since_decode_only_ = 0;
  return true;
}

// The shorter of two, because single steps are slow for other reasons, such as the capture of a graph.
Seconds StepPacer::decode_time() const {
  const Seconds latest = decode_times_[1].value_or(Seconds(0));
  return std::min(latest, decode_times_[0].value_or(latest));
}

Seconds StepPacer::expected_time(const StepLoad& load) const {
  return decode_time() + load.prompt_rows * token_time(load.context).value_or(Seconds(0));
}

Seconds StepPacer::bearable_gap() const {
  if (!decode_times_[1]) return kSmoothGap;
  const Seconds decodes = decode_time();
  return std::max(kLeastGapInDecodes * decodes,
                  std::clamp(kMostGapInDecodes * decodes, kLeastGap, kSmoothGap));
}

// Twice the context costs twice the time at most, which stands in until that context has been measured.
std::optional<Seconds> StepPacer::token_time(int context) const {
  const int wanted = context_class(context, kContextClasses);
  for (int known = wanted; known >= 0; --known) {
    if (token_times_[known]) return *token_times_[known] * (1 << (wanted - known));
  }
  const auto* longer = std::ranges::find_if(token_times_, [](const auto& time) { return time.has_value(); });
  return longer != token_times_.end() ? *longer : std::nullopt;
}

}  // namespace stoker
