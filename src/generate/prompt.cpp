#include "generate/prompt.h"

#include <algorithm>
#include <array>
#include <map>

#include "generate/attachments.h"
#include "generate/request_error.h"
#include "generate/token_limits.h"
#include "text/reply/forcing.h"
#include "text/reply/guide.h"

namespace stoker {
namespace {

using Json = nlohmann::ordered_json;

// The text library throws plain errors, since it does not know the request's fields.
auto blaming(const std::string& field, std::invocable auto work) {
  try {
    return work();
  } catch (const Error& error) {
    throw RequestError(RequestError::Cause::kInvalid, fmt::format("'{}': {}", field, error.what()), field);
  }
}

Json call_for_template(const ToolCall& call) {
  return {{"id", call.id},
          {"type", "function"},
          {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
}

// Templates read OpenAI's shape.
Json messages_for_template(const std::vector<Message>& messages, const Attachments& attachments) {
  constexpr std::array kRoleNames{"system", "user", "assistant", "tool"};
  std::map<std::string_view, std::string_view> tool_by_call_id;
  Json list = Json::array();
  for (const Message& message : messages) {
    Json fields{{"role", kRoleNames.at(static_cast<size_t>(message.role))},
                {"content", attachments.content_of(message)}};
    if (!message.reasoning.empty()) fields["reasoning_content"] = message.reasoning;
    for (const ToolCall& call : message.tool_calls) {
      fields["tool_calls"].push_back(call_for_template(call));
      tool_by_call_id[call.id] = call.name;
    }
    std::string_view name = message.name;
    if (message.role == Role::kTool) {
      fields["tool_call_id"] = message.tool_call_id;
      if (name.empty()) name = tool_by_call_id[message.tool_call_id];
    }
    if (!name.empty()) fields["name"] = name;
    list.push_back(std::move(fields));
  }
  return list;
}

// Null if there are none.
Json tools_for_template(const std::vector<Tool>& tools) {
  const Json no_parameters{{"type", "object"}, {"properties", Json::object()}};
  Json list;
  for (const Tool& tool : tools) {
    Json function{{"name", tool.name}, {"description", tool.description}};
    function["parameters"] = tool.parameters.empty() ? no_parameters : tool.parameters;
    list.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return list;
}

Json variables_for_template(const Conversation& conversation, const ChatTemplate& chat_template) {
  const Thinking& thinking = conversation.thinking;
  Json variables = conversation.template_variables;
  if (thinking.is_enabled) variables.emplace("enable_thinking", *thinking.is_enabled);
  const bool is_off = thinking.is_enabled.has_value() && !*thinking.is_enabled;
  const std::string_view asked =
      is_off && thinking.effort.empty() ? "none" : std::string_view(thinking.effort);
  if (const std::string_view effort = chat_template.efforts().nearest(asked); !effort.empty()) {
    variables.emplace("reasoning_effort", effort);
  }
  return variables;
}

MarkedText render_conversation(const Conversation& conversation, const Json& tools,
                               const Attachments& attachments, const ModelText& text) {
  const ChatTemplate& chat_template = text.chat_template();
  const Json messages = messages_for_template(conversation.messages, attachments);
  Json variables = Json::parse(text.default_template_variables());
  if (const Json own = variables_for_template(conversation, chat_template); !own.empty())
    variables.update(own);
  const ChatInput input{.messages = &messages,
                        .tools = tools.is_null() ? nullptr : &tools,
                        .kwargs = &variables,
                        .add_generation_prompt = conversation.add_generation_prompt,
                        .continue_final_message = conversation.continue_final_message,
                        .has_images = attachments.has_images()};
  return blaming(conversation.fields.messages, [&] { return chat_template.render_api_messages(input); });
}

std::vector<TokenId> encode_prompt(const MarkedText& prompt, const Conversation& conversation,
                                   Attachments& attachments, const ModelText& text) {
  using enum Tokenizer::Framing;
  const std::optional<bool> asked = conversation.add_special_tokens;
  std::vector<TokenId> tokens =
      text.tokenizer().encode(prompt, asked.value_or(false) ? kAddSpecialTokens : kBare);
  const std::optional<TokenId> bos = text.bos_of_chats();
  if (!asked && bos && !tokens.empty() && tokens.front() != *bos) tokens.insert(tokens.begin(), *bos);
  attachments.expand(tokens);
  return tokens;
}

// The model would write them in its own way, and the client would get them as text. Forced calls are in ours.
void refuse_unreadable_calls(const ReplyDemands& demands, const ModelText& text) {
  const bool calls_freely =
      demands.tools && demands.tool_choice == ToolChoice::kAuto && !demands.answer_schema;
  if (!calls_freely || text.reply_format().are_calls_known || !text.chat_template().shows_tools()) return;
  refuse_field("tools",
               "cannot be used, because Stoker does not know the format in which this model's chat template "
               "has it write calls. Start the server with --tool-call-parser if one of those fits, or with "
               "another --chat-template");
}

ReplyDemands demands_of(const Conversation& conversation, const Json& tools) {
  ReplyDemands demands;
  demands.tools = tools.is_null() ? nullptr : &tools;
  demands.tool_choice = conversation.tool_choice;
  demands.tool_name = conversation.chosen_tool;
  demands.parallel_calls = conversation.parallel_calls;
  demands.answer_schema = conversation.answer_schema ? &*conversation.answer_schema : nullptr;
  demands.thinking_budget = conversation.thinking.budget;
  for (const Tool& tool : conversation.tools) {
    if (tool.is_strict) demands.strict_tools.insert(tool.name);
  }
  return demands;
}

}  // namespace

std::string text_of_conversation(const Conversation& conversation, const ServedModel& model) {
  const Attachments attachments(conversation, model);
  return render_conversation(conversation, tools_for_template(conversation.tools), attachments, *model.text)
      .text;
}

std::vector<TokenId> encode_conversation(const Conversation& conversation, const ServedModel& model) {
  const ModelText& text = *model.text;
  Attachments attachments(conversation, model);
  const MarkedText prompt =
      render_conversation(conversation, tools_for_template(conversation.tools), attachments, text);
  refuse_if_too_long_to_count(prompt.text, prompt.from_request, conversation.fields.messages,
                              text.tokenizer());
  return encode_prompt(prompt, conversation, attachments, text);
}

void add_conversation(Job& job, const Conversation& conversation, const ServedModel& model,
                      const Client& client) {
  Attachments attachments(conversation, model);
  attachments.decode(job.settings.cache_salt, client);
  const Json tools = tools_for_template(conversation.tools);
  const MarkedText prompt = render_conversation(conversation, tools, attachments, *model.text);
  job.decoding.continues_text = conversation.continue_final_message;
  job.shows_reasoning = conversation.thinking.is_shown;
  refuse_if_far_too_long(prompt.text, prompt.from_request, conversation.fields.messages, model);
  add_prompt(job, encode_prompt(prompt, conversation, attachments, *model.text), conversation.fields.messages,
             model);
  // The repairs of a progressive start know nothing of an image's positions.
  job.settings.needs_whole_model |= attachments.has_images();
  job.image_bytes = attachments.held_bytes();
  job.settings.embeddings = attachments.take_embeddings();

  const ReplyDemands demands = demands_of(conversation, tools);
  refuse_unreadable_calls(demands, *model.text);
  job.syntax =
      blaming("tool_choice", [&] { return ReplySyntax(model.text->reply_format(), demands, prompt); });
  const bool forces_call =
      demands.tool_choice == ToolChoice::kRequired || demands.tool_choice == ToolChoice::kNamed;
  job.grammar = blaming(forces_call || !demands.answer_schema ? "tools" : conversation.fields.answer_schema,
                        [&] { return reply_grammar(job.syntax, demands, model.tokenizer()); });
  blaming("tools", [&] { job.syntax.enforce_strict_tools(demands, model.tokenizer()); });
  if (demands.thinking_budget) {
    const int free_context = model.context_length() - static_cast<int>(job.prompts.back().size());
    job.thinking_budget =
        budget_within(*demands.thinking_budget, std::min(job.settings.max_tokens, free_context));
  }
  if (conversation.continue_final_message && (forces_call || demands.answer_schema)) {
    refuse_field(conversation.fields.messages,
                 "cannot end with a reply to continue if a schema or a tool call is demanded");
  }
}

void demand_json(Job& job, const Json& schema, const std::string& field, const ModelText& text) {
  job.grammar = blaming(field, [&] {
    GrammarBuilder builder(text.tokenizer());
    return builder.build(builder.json(schema));
  });
}

}  // namespace stoker
