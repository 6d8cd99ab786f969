#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/ids.h"
#include "base/recurrence.h"
#include "base/sampling.h"
#include "step/image_grid.h"

// What the scheduler asks of an executor. Spans are valid only during the call that receives them.
namespace stoker {

// What no step exceeds.
struct StepLimits {
  int tokens = 0;
  int sequences = 0;  // Also the number of slots.
  int samples = 0;
  int histories = 0;  // Sample requests that bring a history.
  int sequence_length = 0;
  int pages = 0;
  int vocab_size = 0;
  int states = 0;  // 0 unless the model has recurrent layers.
  // Layers with a sliding window have a pool of pages to themselves. Both are 0 without such layers, as
  // `pages` is without layers of full attention.
  int window = 0;  // Positions that a token sees, its own included.
  int window_pages = 0;
  int tentative = 0;  // Tentative rows of one chunk.
  int drafting = 0;   // Sequences that have such rows, or have yet to fold them in.
  bool has_draft_head = false;
  int width = 1;            // Numbers in a row of embeddings or hidden states.
  bool is_encoder = false;  // Each chunk is a whole sequence, and brings its Segments.
  int residual_streams = 1;
  bool is_batch_invariant = false;  // No result may depend on how rows are put into steps.
};

// A request to keep the recurrent state as it is after a sequence's first `length` tokens.
struct Snapshot {
  int length = 0;  // A multiple of kPageTokens.
  StateId state = kNoState;
};

// What a chunk returns for the rows at its end.
enum class Want {
  kTokens,      // One sampled token for each.
  kHiddenRows,  // Their final hidden states, after the last norm.
  kPooled,      // The mean of those hidden states.
  kFirstRow,    // In place of one row at the end, the hidden state of the first. For encoders only.
};

// How an encoder divides a sequence, in tokens counted from its end.
struct Segments {
  int second_text = 0;  // These have token type 1, as the document of a pair does.
  int unseen = 0;       // No token attends to these, as with the padding of a ColBERT query.
};

// Stands for a guess that the model's draft head makes at the start of the step.
constexpr TokenId kHeadGuess = -1;

// Numbers that enter the first layer in place of the embeddings of some tokens.
struct EmbeddedRows {
  int first_row = 0;               // Within the chunk.
  std::span<const float> numbers;  // [rows, width]
};

// Consecutive tokens of one sequence.
struct Chunk {
  // Empty for a single token that the host has not seen yet, the one last sampled in `slot`, and in a repair.
  std::span<const TokenId> tokens;
  int slot = 0;
  int start = 0;                  // Position of the first token.
  std::span<const PageId> pages;  // Of the whole sequence, up to the end of this chunk.
  int samples = 0;                // This many tokens at the end need their logits.
  int unlisted_rows = 1;          // Counts where `tokens` is empty.
  Want want = Want::kTokens;

  std::vector<EmbeddedRows> embeddings;

  // Like `pages`, for layers with a sliding window. Pages that no row of this chunk can see may be negative.
  std::span<const PageId> window_pages;

  // This many rows at the end are guesses, which the next chunk of the sequence may roll back by starting
  // earlier. Attention simply overwrites them. A recurrent state cannot be wound back, so no row of such a
  // chunk enters it: all of them, at most `tentative` + 1, go to a log instead.
  int tentative = 0;
  // The first rows of that log, which were accepted and end at `start`. They enter the state before this
  // chunk.
  int folded = 0;
  int log = 0;  // Below the limits' `drafting`. Rows are folded before any chunk of the step logs its own.

  // For a draft head. If the guesses are all kHeadGuess, it samples them as the sequence will, which makes it
  // likelier that the two agree.
  const SamplingParams* sampling = nullptr;
  std::optional<TokenId> next_token;  // The one after this chunk, unless the step samples it.

  // Recurrent layers start from `from_state`, or from nothing, and end in `to_state`, which may be the same.
  // No state that a chunk writes may be read or written by another chunk of its step.
  StateId from_state = kNoState;
  StateId to_state = kNoState;
  std::span<const Snapshot> snapshots;  // By rising length, strictly inside the rows that enter the state.

  Segments segments;
  std::span<const TokenId> earlier_tokens;  // All before `start`, for n-gram embeddings.
  std::span<const ImageGrid> image_grids;   // Of the whole sequence.

  int rows() const { return tokens.empty() ? unlisted_rows : static_cast<int>(tokens.size()); }
  int head_guesses() const { return tentative > 0 && tokens.back() == kHeadGuess ? tentative : 0; }
};

// One pass through the layers. A chunk may read pages that another chunk of the same step fills.
struct Step {
  std::vector<Chunk> chunks;
  // Above 0 the step is a repair: its rows start from that layer's input, which their pages have saved.
  int first_layer = 0;
};

// The choice of one token from one row of logits. The default is a row whose result nobody wants.
struct SampleRequest {
  SamplingParams params;
  int slot = -1;          // Remembers the token, for the next step and for penalties. Negative: none does.
  int position = 0;       // Of the token to be chosen.
  TokenId forced = 0;     // Negative to sample; otherwise this token is only scored.
  int top_logprobs = -1;  // Negative: no log-probabilities at all.
  std::span<const LogitBias> biases;
  std::span<const uint32_t> mask;  // As TokenConstraint::allowed gives it.
  // If not empty, all tokens so far, which replace those that the slot remembers for penalties.
  std::span<const TokenId> history;
  int prompt_length = 0;  // Within `history`.
  // For a row of a chunk's guesses: its guess, and how many there are up to it. The slot remembers a sample
  // only if all guesses before it equal their samples. These rows have no mask, and the same biases as the
  // first.
  TokenId guess = 0;
  int guesses = 0;
};

struct ScoredToken {
  TokenId token = 0;
  float logprob = 0;              // Meaningful only if log-probabilities were asked for.
  std::vector<TokenLogprob> top;  // Most likely first.
  bool is_finite = true;  // If not, the logits held a NaN or an infinity, and the token means nothing.
  TokenId guess = 0;      // As in the request, but never kHeadGuess.
};

struct StepResult {
  std::vector<ScoredToken> tokens;  // One for each sample request, in their order.
  // For each chunk that wants no tokens, in their order: [samples, width] hidden rows, or one pooled row.
  std::vector<std::vector<float>> hidden;
};

}  // namespace stoker
