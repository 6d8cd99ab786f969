#include "server/job.h"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <map>
#include <random>

#include "server/api_error.h"

namespace stoker::api {
namespace {

constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 8 * kKiB;  // All stop strings together.
constexpr size_t kMaxSaltBytes = 1024;
constexpr uint64_t kMaxJobTokens = 16'000'000;  // Prompt tokens of all choices, with their alternatives.

uint64_t random_seed() {
  thread_local std::mt19937_64 generator(std::random_device{}());
  return generator();
}

SamplingParams read_sampling(const Field& body, const GenerationDefaults& defaults) {
  const auto number = [&](std::string_view key, float lowest, float highest, float fallback) {
    const Field field = body[key];
    return field ? field.number(lowest, highest) : fallback;
  };
  SamplingParams sampling{
      .temperature = number("temperature", 0, 100, defaults.temperature.value_or(1)),
      .top_k = std::max(body["top_k"].integer_or(defaults.top_k.value_or(0), -1, kNoLimit), 0),
      .top_p = number("top_p", 0, 1, defaults.top_p.value_or(1)),
      .min_p = number("min_p", 0, 1, defaults.min_p.value_or(0)),
      .repetition_penalty = number("repetition_penalty", 0.01F, 100, defaults.repetition_penalty.value_or(1)),
      .presence_penalty = number("presence_penalty", -2, 2, 0),
      .frequency_penalty = number("frequency_penalty", -2, 2, 0),
      .seed = body["seed"] ? body["seed"].bits() : random_seed(),
  };
  // Both mean the most likely token, and would leave a sampler to divide by nearly zero.
  if (sampling.temperature < 1e-5F || sampling.top_p == 0) sampling.temperature = 0;
  return sampling;
}

std::vector<LogitBias> read_biases(const Field& biases, int vocab_size) {
  std::map<TokenId, float> by_token;
  for (const auto& [key, bias] : biases.members(kMaxLogitBiases)) {
    TokenId token = -1;
    const auto [rest, error] = std::from_chars(key.begin(), key.end(), token);
    if (error != std::errc() || rest != key.end() || token < 0 || token >= vocab_size) {
      biases.refuse(
          fmt::format("must have token ids from 0 to {} as keys, not '{:.40}'", vocab_size - 1, key));
    }
    by_token[token] = bias.number(-100, 100);
  }
  std::vector<LogitBias> list;
  list.reserve(by_token.size());
  for (const auto& [token, bias] : by_token) list.push_back({token, bias});
  return list;
}

std::vector<TokenId> read_stop_tokens(const Field& body, const ServedModel& model) {
  std::vector<TokenId> tokens;
  for (const Field& id : body["stop_token_ids"].items(kMaxStops)) {
    tokens.push_back(id.integer(0, model.spec.vocab_size - 1));
  }
  if (body["ignore_eos"].boolean_or(false)) return tokens;
  for (const auto ends :
       {model.tokenizer().end_of_generation(), std::span(model.text->defaults().stop_tokens)}) {
    tokens.insert(tokens.end(), ends.begin(), ends.end());
  }
  return tokens;
}

// Agents look for these very phrases, Anthropic's and then OpenAI's, to know when to shorten their history.
[[noreturn]] void refuse_long_prompt(size_t tokens, int most, int context, const Field& source) {
  throw ApiError(400,
                 fmt::format("The prompt is too long: {} tokens > {} maximum. This model's maximum context "
                             "length is {} tokens, the reply included. Shorten '{}'.",
                             tokens, most, context, source.path()),
                 source.path(), "context_length_exceeded");
}

// A template closes each turn with the token that a reply ends with. Raw prompts may spell a chat out too.
std::vector<int> find_turn_ends(std::span<const TokenId> prompt, const ModelText& text) {
  std::vector<TokenId> closers = text.defaults().stop_tokens;
  std::ranges::copy(text.tokenizer().end_of_generation(), std::back_inserter(closers));
  std::vector<int> ends;
  for (int i = 0; i < std::ssize(prompt); ++i) {
    if (std::ranges::find(closers, prompt[i]) != closers.end()) ends.push_back(i + 1);
  }
  return ends;
}

}  // namespace

GenerationRequest Job::request_for(int choice, const ModelText& text) const {
  GenerationRequest request = settings;
  request.prompt = prompt_of(choice);
  request.turn_ends = find_turn_ends(request.prompt, text);
  request.sampling.seed += choice % samples;
  if (grammar) request.constraint = text.masks().follow(*grammar);
  return request;
}

Job read_job(const Field& body, const ServedModel& model) {
  Job job;
  job.settings.sampling = read_sampling(body, model.text->defaults());
  job.settings.biases = read_biases(body["logit_bias"], model.spec.vocab_size);
  job.settings.stop_tokens = read_stop_tokens(body, model);
  job.settings.needs_whole_model = body["full_model"].boolean_or(false);
  job.settings.cache_salt = body["cache_salt"].text_or("");
  if (job.settings.cache_salt.size() > kMaxSaltBytes) {
    body["cache_salt"].refuse(fmt::format("is longer than {} bytes", kMaxSaltBytes));
  }
  return job;
}

std::vector<std::string> read_stop_strings(const Field& stop) {
  std::vector<std::string> strings;
  size_t bytes = 0;
  for (const Field& item : stop.is_text() ? std::vector{stop} : stop.items(kMaxStops)) {
    bytes += strings.emplace_back(item.text()).size();
    if (bytes > kMaxStopBytes) stop.refuse(fmt::format("holds more than {}", format_size(kMaxStopBytes)));
  }
  return strings;
}

void add_prompt(Job& job, std::vector<TokenId> prompt, const Field& source, const ServedModel& model) {
  const int most = model.context_length() - std::min(job.settings.max_tokens, 1);
  if (prompt.empty()) source.refuse("gives a prompt without any token");
  if (std::ssize(prompt) > most) refuse_long_prompt(prompt.size(), most, model.context_length(), source);
  job.prompts.push_back(std::move(prompt));

  uint64_t tokens = 0;
  for (const std::vector<TokenId>& each : job.prompts) tokens += each.size();
  tokens *= job.samples * (1 + job.settings.prompt_logprobs.value_or(0));
  if (job.choices() > kMaxChoices || tokens > kMaxJobTokens) {
    source.refuse(
        fmt::format("takes the request past {} choices, or {} prompt tokens and alternatives over all "
                    "its choices. Split it into several requests",
                    format_count(kMaxChoices), format_count(kMaxJobTokens)));
  }
}

}  // namespace stoker::api
