#include "server/openai/request.h"

#include <fmt/core.h>

namespace stoker::api::openai {
namespace {

constexpr int kMaxSamples = 128;

// Other unknown fields are harmless, but to ignore one of these would give a reply that was not asked for.
void refuse_unsupported(const Field& body) {
  for (const char* key :
       {"suffix", "use_beam_search", "bad_words", "allowed_token_ids", "truncate_prompt_tokens",
        "include_stop_str_in_output", "audio", "web_search_options"}) {
    if (body[key].is_set()) body[key].refuse("is not supported");
  }
  for (const char* key : {"structured_outputs", "guided_json", "guided_regex", "guided_choice",
                          "guided_grammar", "grammar", "json_schema"}) {
    if (body[key].is_set()) body[key].refuse("is not supported. Use 'response_format' with a JSON schema");
  }
  if (body["functions"].is_set()) body["functions"].refuse("is not supported. Use 'tools'");
  if (body["prompt_logprobs"]) {
    body["prompt_logprobs"].refuse("is not supported. Use 'echo' with 'logprobs' on /v1/completions");
  }
}

// Benchmarks set it to `max_tokens`, for replies of a fixed length.
void apply_min_tokens(const Field& min_tokens, GenerationRequest& settings) {
  if (!min_tokens.is_set() || settings.stop_tokens.empty()) return;
  if (min_tokens.integer(0, kNoLimit) < settings.max_tokens)
    min_tokens.refuse("is supported only if it equals 'max_tokens'");
  settings.stop_tokens.clear();
}

void check_content(const Field& content) {
  if (!content || content.is_text()) return;
  if (!content.is_list()) content.refuse("must be a string or a list of text parts");
  for (const Field& part : content.items()) {
    const std::string& type = part["type"].text();
    if (type != "text") part.refuse(fmt::format("is of type '{:.40}', but this model reads only text", type));
    part["text"].text();
  }
}

void check_message(const Field& message) {
  const std::string_view role = message["role"].one_of({"system", "developer", "user", "assistant", "tool"});
  if (role != "assistant") message["content"].required();
  check_content(message["content"]);
  for (const Field& call : message["tool_calls"].items()) call["function"]["name"].text();
}

}  // namespace

Job read_shared_fields(const Field& body, int max_tokens, const ServedModel& model) {
  refuse_unsupported(body);
  Job job = read_job(body, model);
  job.settings.max_tokens = max_tokens;
  apply_min_tokens(body["min_tokens"], job.settings);
  job.samples = body["n"].integer_or(1, 1, kMaxSamples);
  if (body["best_of"].integer_or(1, 1, kNoLimit) > job.samples) {
    body["best_of"].refuse("is supported only if it equals 'n'");
  }
  job.stop_strings = read_stop_strings(body["stop"]);
  job.decoding.keep_control_tokens = !body["skip_special_tokens"].boolean_or(true);
  return job;
}

Tokenizer::Framing read_framing(const Field& body, bool adds_by_default) {
  using enum Tokenizer::Framing;
  return body["add_special_tokens"].boolean_or(adds_by_default) ? kAddSpecialTokens : kBare;
}

Conversation read_conversation(const Field& body) {
  const Field messages = body["messages"];
  messages.first();
  for (const Field& message : messages.items()) check_message(message);

  Conversation conversation{.framing = read_framing(body, false)};
  ChatInput& input = conversation.input;
  input.messages = &messages.json();
  if (const Field kwargs = body["chat_template_kwargs"]) input.kwargs = &kwargs.object();
  input.continue_final_message = body["continue_final_message"].boolean_or(false);
  input.add_generation_prompt = body["add_generation_prompt"].boolean_or(!input.continue_final_message);
  if (input.add_generation_prompt && input.continue_final_message) {
    body["continue_final_message"].refuse("cannot go with 'add_generation_prompt'");
  }
  return conversation;
}

}  // namespace stoker::api::openai
