#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "schedule/prompt_embeddings.h"
#include "schedule/prompt_prefetch.h"
#include "schedule/request.h"
#include "state/state_cache.h"
#include "step/step.h"

namespace stoker {

// Without state, a later chunk knows nothing of an earlier one. So a prompt must be computed in one step.
inline bool keeps_state(const StepLimits& limits) {
  return limits.pages > 0 || limits.window > 0 || limits.states > 0;
}

// A request and its progress. `state.computed` chases `target()`: prefill, decoding, cache hits and resuming
// after a preemption differ only in how far behind it is. The output of a row, be it a sample or a hidden
// state, is counted at the position after that row.
struct Sequence {
  static constexpr int kShortTokens = 512;

  // Checks the request and hashes its prompt, so it is best made off the engine's thread. Throws Error.
  Sequence(RequestId request_id, GenerationRequest from, const StepLimits& limits);

  // Tokens to compute before another can be sampled. One that is still on the device counts.
  int target() const { return std::min(std::max(prompt_length, next_sample), end - 1); }
  int remaining() const { return target() - state.computed; }
  bool is_decoding() const { return remaining() == 1 && !needs_history && !state.resumption.is_pending; }
  bool is_verifying() const { return !verified_rows.empty(); }
  // If not, it is still on the device.
  bool has_last_token() const { return std::ssize(tokens) >= next_sample; }

  // How many guesses its next step could verify, as far as the request goes. May be negative.
  int most_guesses() const;

  // Of a step that has verified guesses: whether a sample equals the guess after it, and does not end the
  // reply.
  bool confirms_guess(std::span<const ScoredToken> samples, int index) const;

  // Making room for a short sequence costs the others little.
  bool is_short() const { return target() <= kShortTokens; }

  // Whether its next token can be sampled without waiting for a constraint.
  bool has_mask() const;

  // Whether to decode it before its mask is ready, so that the mask is computed while the layers run.
  bool expects_mask_in_time() const { return next_sample > std::max(prompt_length, late_masks_until); }

  // Takes back the sample that was last scheduled. Each time, it waits for its masks for twice as long.
  void note_late_mask();

  // Logits are not cached, so the token before a sample must be computed.
  int reusable() const { return next_sample - 1; }

  int all_cached_tokens() const {
    return std::reduce(cached_tokens.values.begin(), cached_tokens.values.end());
  }

  // Comes before its state is released.
  void note_preemption();

  // These throw what the constraint throws.
  SampleRequest make_sample_request(int position, bool with_history) const;
  void receive(int position, ScoredToken token, GenerationEvent& event);

  // Takes the output of a chunk with `count` hidden rows. The event is empty if there is nothing to report
  // yet.
  GenerationEvent receive_hidden(int first_position, int count, std::vector<float> hidden);

  RequestId id;
  RequestId group;
  GenerationRequest request;            // Its prompt and embeddings have moved out.
  std::vector<TokenId> tokens;          // The prompt, and the output that has reached the host.
  std::vector<LogitBias> early_biases;  // Up to `min_tokens`: the request's, and against its stop tokens.
  int prompt_length;
  int end;          // The length at which it finishes.
  int next_sample;  // The position of the first token whose sample has not been scheduled.
  PromptEmbeddings embeddings;
  SequenceState state;
  PromptPrefetch prefetch;
  std::vector<TokenId> verified_rows;  // While a step verifies guesses: the last token, and then those.
  std::vector<double> hidden_sums;     // Over the rows that have been pooled so far.

  int slot = -1;               // While it runs.
  bool needs_history = false;  // It has penalties, and its slot does not know its tokens yet.
  bool finished = false;

  std::optional<uint64_t> blocked_since;  // The step at which it first found no room as the queue's head.
  bool has_passed = false;                // It started while the queue's head had no room.
  int protected_steps = 0;                // Of progress, before a short sequence may displace it again.

  int late_masks = 0;
  int late_masks_until = 0;  // The position up to which its masks are taken to be late.

  PerTier<int> cached_tokens{};
  int computed_before_preemption = 0;  // Finding these again is no cache hit.
  PerTier<int> cached_before_preemption{};

 private:
  bool is_stop_token(TokenId token) const { return std::ranges::binary_search(request.stop_tokens, token); }
};

}  // namespace stoker
