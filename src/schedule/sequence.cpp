#include "schedule/sequence.h"

#include <utility>

#include "base/error.h"
#include "base/units.h"

namespace stoker {
namespace {

constexpr int kTokensAfterLateMask = 32;
constexpr int kMostDoublings = 16;

void check_token(TokenId token, const char* field, int vocab_size) {
  if (token < 0 || token >= vocab_size) {
    fail("{} holds token id {}, but the model's ids go from 0 to {}.", field, token, vocab_size - 1);
  }
}

void check_hidden_rows(const GenerationRequest& request) {
  if (request.first_hidden_row < 0 || request.first_hidden_row >= std::ssize(request.prompt)) {
    fail("Hidden states are wanted from token {}, but the prompt has {}.", request.first_hidden_row,
         request.prompt.size());
  }
  if (request.prompt_logprobs || request.constraint) {
    fail("A request for hidden states can have neither log-probabilities nor a constraint.");
  }
}

void check_fits_one_step(const GenerationRequest& request, const StepLimits& limits) {
  if (request.want == Want::kTokens) fail("This model gives hidden states, and cannot continue a prompt.");
  if (!request.embeddings.empty()) fail("This model takes token ids, and no embeddings.");
  if (std::ssize(request.prompt) > limits.tokens) {
    fail(
        "prompt has {} tokens, but this model reads at most {}. Shorten it, or raise "
        "--max-num-batched-tokens.",
        format_count(request.prompt.size()), format_count(limits.tokens));
  }
}

void check_request(const GenerationRequest& request, const StepLimits& limits) {
  if (request.prompt.empty()) fail("prompt is empty. Send at least one token.");
  if (request.max_tokens < 0) fail("max_tokens is {}, but cannot be negative.", request.max_tokens);
  const bool generates = request.want == Want::kTokens && request.max_tokens > 0;
  if (std::ssize(request.prompt) + (generates ? 1 : 0) > limits.sequence_length) {
    fail("prompt has {} tokens, but the context holds {}, the reply included. Shorten the prompt.",
         format_count(request.prompt.size()), format_count(limits.sequence_length));
  }
  if (request.biases.size() > kMaxLogitBiases) {
    fail("logit_bias has {} entries, but at most {} are allowed.", request.biases.size(), kMaxLogitBiases);
  }
  for (const int count : {request.logprobs.value_or(0), request.prompt_logprobs.value_or(0)}) {
    if (count < 0 || count > kMaxTopLogprobs) {
      fail("logprobs is {}, but must be from 0 to {}.", count, kMaxTopLogprobs);
    }
  }
  for (const TokenId token : request.prompt) check_token(token, "prompt", limits.vocab_size);
  for (const LogitBias& bias : request.biases) check_token(bias.token, "logit_bias", limits.vocab_size);
  if (request.want != Want::kTokens) check_hidden_rows(request);
  if (!keeps_state(limits)) check_fits_one_step(request, limits);
  if (request.want == Want::kFirstRow && !limits.is_encoder)
    fail("Only an encoder gives its first row alone.");
}

std::vector<LogitBias> biases_against_stopping(const GenerationRequest& request, const StepLimits& limits) {
  std::vector<LogitBias> biases = request.biases;
  for (const TokenId token : request.stop_tokens) {
    if (token < 0 || token >= limits.vocab_size) continue;  // A generation config may name any id.
    std::erase_if(biases, [&](const LogitBias& bias) { return bias.token == token; });
    biases.push_back({token, kForbiddingBias});
  }
  if (biases.size() > kMaxLogitBiases) {
    fail("with min_tokens, logit_bias and the stop tokens may name at most {} tokens together.",
         kMaxLogitBiases);
  }
  return biases;
}

}  // namespace

Sequence::Sequence(RequestId request_id, GenerationRequest from, const StepLimits& limits)
    : id(request_id),
      group(from.group.value_or(request_id)),
      request(std::move(from)),
      state{.keys = PrefixKeys(request.cache_salt, request.tenant)} {
  check_request(request, limits);
  tokens = std::exchange(request.prompt, {});
  prompt_length = static_cast<int>(tokens.size());
  if (request.want == Want::kTokens) {
    end = prompt_length + std::min(request.max_tokens, limits.sequence_length - prompt_length);
    next_sample = request.prompt_logprobs ? 1 : prompt_length;
  } else {
    end = prompt_length + 1;
    if (request.want == Want::kFirstRow) request.first_hidden_row = prompt_length - 1;  // One row comes back.
    next_sample = request.first_hidden_row + 1;
    request.sampling = {};
  }
  embeddings = {std::exchange(request.embeddings, {}), prompt_length, limits.width};
  embeddings.add_to(state.keys);
  state.keys.extend(tokens);
  state.prompt = {prompt_length, std::exchange(request.turn_ends, {})};
  std::ranges::sort(request.stop_tokens);
  if (request.min_tokens > 0) early_biases = biases_against_stopping(request, limits);
}

// A mask is known only once the token before it is, and all rows of a step have the same biases. The first
// decode step has no guesses, so that each request shows what a plain step takes.
int Sequence::most_guesses() const {
  const int generated = next_sample - prompt_length;
  if (generated < 2 || (request.constraint && !request.constraint->is_free())) return 0;
  const int tokens_left = generated < request.min_tokens
                              ? std::min(end - next_sample, request.min_tokens - generated)
                              : end - next_sample;
  return tokens_left - 1;
}

bool Sequence::confirms_guess(std::span<const ScoredToken> samples, int index) const {
  const ScoredToken& sample = samples[index];
  return index + 1 < std::ssize(samples) && sample.is_finite && sample.token == samples[index + 1].guess &&
         !is_stop_token(sample.token);
}

bool Sequence::has_mask() const {
  return !request.constraint || (has_last_token() && request.constraint->await_mask(Seconds(0)));
}

void Sequence::note_late_mask() {
  --next_sample;
  late_masks_until = next_sample + (kTokensAfterLateMask << std::min(late_masks++, kMostDoublings));
}

void Sequence::note_preemption() {
  if (state.resumption
          .is_pending) {  // Without their snapshot or window, the pages that it found spare nothing.
    cached_tokens = cached_before_preemption;
  } else {
    cached_before_preemption = cached_tokens;
    computed_before_preemption = std::max(computed_before_preemption, state.computed);
  }
}

SampleRequest Sequence::make_sample_request(int position, bool with_history) const {
  if (position < prompt_length) {
    return {.position = position, .forced = tokens[position], .top_logprobs = *request.prompt_logprobs};
  }
  SampleRequest sample{
      .params = request.sampling,
      .slot = slot,
      .position = position,
      .forced = -1,
      .top_logprobs = request.logprobs.value_or(-1),
      .biases = position - prompt_length < request.min_tokens ? early_biases : request.biases,
      .prompt_length = prompt_length};
  if (request.constraint) sample.mask = request.constraint->allowed();
  if (with_history) sample.history = tokens;
  return sample;
}

void Sequence::receive(int position, ScoredToken token, GenerationEvent& event) {
  if (position + 1 == end) event.finish = FinishReason::kLength;
  if (position < prompt_length) {
    event.prompt_scores.push_back(std::move(token));
    return;
  }
  tokens.push_back(token.token);
  state.keys.extend(tokens);
  event.token = std::move(token);
  if (is_stop_token(tokens.back())) event.finish = FinishReason::kStopToken;
  if (request.constraint && !event.finish) request.constraint->accept(tokens.back());
}

GenerationEvent Sequence::receive_hidden(int first_position, int count, std::vector<float> hidden) {
  GenerationEvent event;
  if (first_position + count == end) event.finish = FinishReason::kLength;
  if (request.want == Want::kHiddenRows) {
    event.hidden = std::move(hidden);
    return event;
  }
  // Each chunk returns the mean of its own rows.
  hidden_sums.resize(hidden.size());
  for (size_t i = 0; i < hidden.size(); ++i) hidden_sums[i] += static_cast<double>(hidden[i]) * count;
  if (!event.finish) return event;
  const int rows = prompt_length - request.first_hidden_row;
  for (const double sum : hidden_sums) event.hidden.push_back(static_cast<float>(sum / rows));
  return event;
}

}  // namespace stoker
