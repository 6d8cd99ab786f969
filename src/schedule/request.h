#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"
#include "base/sampling.h"
#include "base/tenant.h"
#include "step/embedding_source.h"
#include "step/step.h"
#include "step/token_constraint.h"

namespace stoker {

using RequestId = uint64_t;

// A token with this bias is sampled only if a constraint allows no other, which is why it is finite.
constexpr float kForbiddingBias = -1e6F;

// Rows that enter the first layer in place of the embeddings of some tokens of a prompt, as an image's do.
struct InputEmbeddings {
  int position = 0;  // Of the first token that they replace.
  int count = 0;
  std::shared_ptr<const EmbeddingSource> source;
  int first_row = 0;     // Among the source's.
  int grid_columns = 0;  // Above 0, they have the positions of an ImageGrid this wide.

  int end() const { return position + count; }
};

// One sequence to continue, or to take hidden states from. For several samples of one prompt, submit several
// requests with different seeds: the prompt is computed once.
struct GenerationRequest {
  std::vector<TokenId> prompt;
  std::vector<int> turn_ends;               // Rising lengths of the prompt at which a turn of a chat ends.
  std::vector<InputEmbeddings> embeddings;  // By rising position. The cache tells prompts apart by them too.

  // Unless it wants tokens, the request ends with its prompt, and the settings for sampling mean nothing.
  Want want = Want::kTokens;
  int first_hidden_row =
      0;              // Hidden states are wanted from this token on. Earlier ones may come from the cache.
  Segments segments;  // For an encoder.

  SamplingParams sampling;
  std::vector<LogitBias> biases;                     // Each token at most once.
  int max_tokens = std::numeric_limits<int>::max();  // The end of the context ends a request too. May be 0.
  std::vector<TokenId> stop_tokens;
  int min_tokens =
      0;  // Until the reply has this many, a stop token is sampled only if the constraint insists.
  std::optional<int> logprobs;         // Score each generated token, and list this many alternatives.
  std::optional<int> prompt_logprobs;  // The same for the prompt, which then cannot come from the cache.
  std::string cache_salt;              // Only requests with equal salts and tenants share cached state.
  TenantId tenant = kSoleTenant;
  // The choices of one request of a client form a group, and share one claim to slots. All but the first name
  // the id of the first here.
  std::optional<RequestId> group;
  std::shared_ptr<TokenConstraint> constraint;
  bool needs_whole_model = false;  // It waits for the end of a progressive start.
};

enum class FinishReason {
  kStopToken,  // The same event carries that token.
  kLength,
  kCancelled,
  kShutdown,
  kError,
};

// Progress of a request. Its last event, and no other, has `finish`.
struct GenerationEvent {
  // Scores of the prompt from its second token on, in order, spread over the events up to the first `token`.
  std::vector<ScoredToken> prompt_scores;
  std::optional<ScoredToken> token;
  std::vector<float> hidden;      // The next hidden rows, or in the last event the pooled row.
  int cached_tokens = 0;          // Of the prompt. Final from the first `token` on.
  std::optional<int> load_stage;  // The lowest so far, if a partial model has chosen or scored a token.
  std::optional<FinishReason> finish;
  std::string error;  // With kError.
};

}  // namespace stoker
