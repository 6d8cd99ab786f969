#pragma once

#include <array>
#include <optional>

#include "base/units.h"
#include "step/step.h"

namespace stoker {

// Bounds on the prompt tokens of a step that streams wait for.
struct PromptShare {
  int least = 32;  // Below this, a device does not read prompts efficiently.
  int most = 0;
};

// What the time of a step depends on.
struct StepLoad {
  int decode_rows = 0;
  int guesses = 0;      // Among those.
  int head_passes = 0;  // Through the draft head, to make them.
  int prompt_rows = 0;
  int context = 0;  // The position at which the prompt that is furthest on goes on.

  static StepLoad of(const Step& step);
};

// Sizes the prompt share of steps that streams wait for, from the measured time of earlier steps. A step
// counts as the time of its decodes alone, plus a time for each prompt token that grows with the context.
class StepPacer {
 public:
  explicit StepPacer(PromptShare bounds);

  void note(const StepLoad& load, Seconds took);

  // Prompt tokens that keep a step with these decodes within the gap that streams can bear.
  int prompt_share(int decode_rows, int context) const;

  // Asked once for each step that has both decodes and prompts to choose from. If true, it takes no prompt.
  bool take_decode_only_turn(int share);

  // Both are zero until there is a measurement.
  Seconds decode_time() const;
  Seconds expected_time(const StepLoad& load) const;

  int most_share() const { return bounds_.most; }

 private:
  static constexpr int kContextClasses = 12;  // Each for twice the context of the one before.

  Seconds bearable_gap() const;
  std::optional<Seconds> token_time(int context) const;

  PromptShare bounds_;
  std::array<std::optional<Seconds>, 2> decode_times_;  // The latest two.
  std::array<std::optional<Seconds>, kContextClasses> token_times_;
  int decode_only_turns_ = 0;
  int turns_since_decode_only_ = 0;
};

}  // namespace stoker
