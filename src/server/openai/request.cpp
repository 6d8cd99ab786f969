#include "server/openai/request.h"

#include <set>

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

Field function_of(const Field& tool) {
  if (tool["type"]) tool["type"].one_of({"function"});
  return tool["function"].required();
}

ToolChoice read_tool_mode(const Field& mode) {
  const std::string_view name = mode.one_of({"auto", "none", "required"});
  if (name == "auto") return ToolChoice::kAuto;
  return name == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
}

void read_tools(const Field& body, Conversation& conversation) {
  ReplyDemands& demands = conversation.demands;
  demands.parallel_calls = body["parallel_tool_calls"].boolean_or(true);
  const Field choice = body["tool_choice"];
  std::optional<std::set<std::string_view>> allowed;
  if (choice.is_text()) {
    demands.tool_choice = read_tool_mode(choice);
  } else if (choice["type"].text_or("") == "allowed_tools") {
    demands.tool_choice = read_tool_mode(choice["allowed_tools"]["mode"]);
    allowed.emplace();
    for (const Field& tool : choice["allowed_tools"]["tools"].items(kMaxTools)) {
      allowed->insert(function_of(tool)["name"].text());
    }
  } else if (choice) {
    demands.tool_choice = ToolChoice::kNamed;
    demands.tool_name = function_of(choice)["name"].text();
  }
  for (const Field& tool : body["tools"].items(kMaxTools)) {
    const Field function = function_of(tool);
    if (allowed && !allowed->contains(function["name"].text())) continue;
    conversation.add_tool(function["name"], function["description"], function["parameters"]);
  }
}

void read_response_format(const Field& format, Conversation& conversation) {
  if (!format) return;
  const std::string_view type = format["type"].one_of({"text", "json_object", "json_schema"});
  // llama.cpp's clients put a schema beside `json_object`.
  if (type == "json_object") conversation.set_answer_schema(format["schema"]);
  if (type == "json_schema") conversation.set_answer_schema(format["json_schema"]["schema"].required());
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

  Conversation conversation;
  conversation.framing = read_framing(body, false);
  read_tools(body, conversation);
  read_response_format(body["response_format"], conversation);
  if (const Field effort = body["reasoning_effort"]) {
    conversation.set_thinking(effort.text() != "none");
    if (effort.text() != "none") conversation.set_variable("reasoning_effort", effort.json());
  }
  conversation.set_variables(body["chat_template_kwargs"]);

  ChatInput& input = conversation.input;
  input.messages = &messages.json();
  input.continue_final_message = body["continue_final_message"].boolean_or(false);
  input.add_generation_prompt = body["add_generation_prompt"].boolean_or(!input.continue_final_message);
  if (input.add_generation_prompt && input.continue_final_message) {
    body["continue_final_message"].refuse("cannot go with 'add_generation_prompt'");
  }
  return conversation;
}

}  // namespace stoker::api::openai
