#include "runner/sampler.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace stoker {
namespace {

int mask_words(int vocab_size) { return divide_up(vocab_size, 32); }

void count_uses(const SampleRequest& request, std::span<TokenUse> uses) {
  std::ranges::fill(uses, 0);
  for (const TokenId token : request.history.first(request.prompt_length)) uses[token] = kUsedInPrompt;
  for (const TokenId token : request.history.subspan(request.prompt_length))
    uses[token] = one_more_use(uses[token]);
}

void copy_mask(std::span<const uint32_t> mask, std::span<uint32_t> row) {
  const auto end = std::copy_n(mask.begin(), std::min(mask.size(), row.size()), row.begin());
  std::fill(end, row.end(), 0);
}

}  // namespace

Sampler::Input::Input(Arena& arena, const InputSizes& sizes)
    : rows(arena.take<SampleRow>(sizes.rows)),
      biases(arena.take<LogitBias>(sizes.biases)),
      masks(arena.take<uint32_t>(sizes.mask_words)) {}

Sampler::Memory::Memory(Arena& arena, const StepLimits& limits, int use_rows) {
  const size_t slots = limits.sequences;
  const InputSizes largest{.rows = static_cast<size_t>(limits.samples),
                           .biases = slots * kMaxLogitBiases,
                           .mask_words = slots * mask_words(limits.vocab_size)};
  input = arena.take<std::byte>(arena_bytes<Input>(largest));
  output = arena.take<SampledToken>(limits.samples);
  uses = {arena.take<TokenUse>(static_cast<size_t>(use_rows) * limits.vocab_size), use_rows,
          limits.vocab_size};
  token_table = arena.take<TokenId>(TokenPlaces(limits).size());
}

size_t Sampler::device_bytes(const StepLimits& limits) {
  return arena_bytes<Memory>(limits, limits.sequences);
}

size_t Sampler::staging_bytes(const StepLimits& limits) {
  return arena_bytes<Memory>(limits, limits.histories);
}

Sampler::Sampler(Device& device, const StepLimits& limits, Collective* collective)
    : device_(device),
      collective_(collective),
      vocab_size_(limits.vocab_size),
      places_(limits),
      device_buffer_(device.allocate(device_bytes(limits))),
      staging_buffer_(device.allocate_staging(staging_bytes(limits))),
      memory_(lay_out<Memory>(device_buffer_.get(), limits, limits.sequences)),
      staging_(lay_out<Memory>(staging_buffer_.get(), limits, limits.histories)),
      fence_(device.make_fence()) {}

void Sampler::queue(PartialSums logits, std::span<const SampleRequest> samples, RowMove* last_rows) {
  top_counts_.clear();
  for (const SampleRequest& request : samples)
    top_counts_.push_back(std::clamp(request.top_logprobs, 0, vocab_size_));
  if (samples.empty()) return;
  upload_histories(samples);
  SampleArgs args = upload_requests(logits, samples);
  args.last_rows = last_rows;
  device_.sample(args);
  device_.accept(args);
  share_tokens();
}

void Sampler::share_tokens() const {
  if (collective_) collective_->broadcast({memory_.token_table, static_cast<size_t>(places_.size())});
}

void Sampler::queue_download() {
  if (!top_counts_.empty())
    device_.download(staging_.output, memory_.output, top_counts_.size() * sizeof(SampledToken));
  fence_->place();
}

void Sampler::upload_histories(std::span<const SampleRequest> samples) {
  int staged = 0;
  for (const SampleRequest& request : samples) {
    if (request.history.empty()) continue;
    const std::span<TokenUse> uses(staging_.uses.row(staged++), vocab_size_);
    count_uses(request, uses);
    device_.upload(memory_.uses.row(request.slot), uses.data(), uses.size_bytes());
  }
}

SampleArgs Sampler::upload_requests(PartialSums logits, std::span<const SampleRequest> samples) {
  const int words = mask_words(vocab_size_);
  InputSizes sizes{.rows = static_cast<size_t>(logits.rows)};
  for (const SampleRequest& request : samples) {
    sizes.biases += request.guesses > 0 ? 0 : request.biases.size();
    sizes.mask_words += request.mask.empty() ? 0 : words;
  }

  // Padding cannot be cut off, since the parts of the logits lie a whole table apart. It gets idle requests.
  const SampleRequest padding;
  const auto staged = lay_out<Input>(staging_.input, sizes);
  int biases = 0;
  int masks = 0;
  for (size_t i = 0; i < sizes.rows; ++i) {
    const SampleRequest& request = i < samples.size() ? samples[i] : padding;
    const bool is_guess = request.guesses > 0;
    const int slot = request.slot;
    staged.rows[i] = {.params = request.params,
                      .slot = slot,
                      .position = request.position,
                      .forced = request.forced,
                      .top_logprobs = std::min(request.top_logprobs, vocab_size_),
                      .first_bias = is_guess ? staged.rows[i - 1].first_bias : biases,
                      .bias_count = static_cast<int>(request.biases.size()),
                      .mask = request.mask.empty() ? -1 : masks,
                      .guesses = request.guesses,
                      .guess = request.guess == kHeadGuess
                                   ? token_reference(places_.of_input(slot, request.guesses))
                                   : request.guess,
                      .place = slot < 0 ? -1 : places_.of_sample(slot, request.guesses)};
    if (is_guess) continue;
    std::ranges::copy(request.biases, staged.biases + biases);
    biases += staged.rows[i].bias_count;
    if (!request.mask.empty()) copy_mask(request.mask, std::span(staged.masks + masks++ * words, words));
  }
  device_.upload(memory_.input, staging_.input, arena_bytes<Input>(sizes));

  const auto input = lay_out<Input>(memory_.input, sizes);
  return {.logits = logits,
          .rows = input.rows,
          .biases = input.biases,
          .masks = {input.masks, masks, words},
          .uses = memory_.uses,
          .token_table = memory_.token_table,
          .out = memory_.output};
}

StepResult Sampler::collect() {
  fence_->wait();
  std::vector<ScoredToken> tokens(top_counts_.size());
  for (size_t i = 0; i < tokens.size(); ++i) {
    const SampledToken& sampled = staging_.output[i];
    tokens[i] = {.token = sampled.chosen.token,
                 .logprob = sampled.chosen.logprob,
                 .top = {sampled.top, sampled.top + top_counts_[i]},
                 .is_finite = sampled.is_finite,
                 .guess = sampled.guess};
  }
  return {.tokens = std::move(tokens)};
}

}  // namespace stoker
