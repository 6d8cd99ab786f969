#include "server/responses/request.h"

#include <algorithm>
#include <array>
#include <iterator>

#include <fmt/core.h>

#include "server/api_error.h"
#include "server/conversation_fields.h"
#include "server/openai/request.h"
#include "server/responses/history.h"
#include "server/unsupported_fields.h"

namespace stoker::api::responses {
namespace {

constexpr std::string_view kUseChats = "Use /v1/chat/completions for log-probabilities";

bool includes_logprobs(const Field& include) {
  return std::ranges::any_of(include.items(),
                             [](const Field& each) { return each.text().ends_with(".logprobs"); });
}
bool is_not_standard(const Field& mode) { return mode.text() != "standard"; }

constexpr auto kUnsupportedResponseFields = std::to_array<UnsupportedField>({
    {"background", is_set, "Use 'stream'"},
    {"conversation", is_set, "Use 'previous_response_id'"},
    {"prompt", is_set, "Put the prompt's text into 'instructions'"},
    {"context_management", is_set, "Use 'truncation', or shorten the history in the client"},
    {"messages", is_set, "Use 'input'"},
    {"include", includes_logprobs, kUseChats},
    {"top_logprobs", is_set, kUseChats},
    {"logprobs", is_set, kUseChats},
    {"n_probs", is_set, kUseChats},
});

constexpr auto kUnsupportedReasoning =
    std::to_array<UnsupportedField>({{"mode", is_not_standard}, {"experimental"}});

void read_text_format(const Field& format, Conversation& conversation) {
  if (!format) return;
  if (format["type"].one_of({"text", "json_object", "json_schema"}) == "text") {
    conversation.answer_schema.reset();
  } else {
    read_answer_schema(format["schema"], conversation);
  }
}

// Open models have no setting for the length of an answer, so it is asked for in words.
Message read_instructions(const Field& body) {
  Message instructions{.role = Role::kSystem};
  instructions.add_text(body["instructions"].text_or(""));
  if (const Field verbosity = body["text"]["verbosity"]) {
    const std::string_view level = verbosity.one_of({"low", "medium", "high"});
    if (level != "medium")
      instructions.add_text(level == "low" ? "Keep your answers brief." : "Answer in detail.");
  }
  return instructions;
}

void read_reasoning_context(const Field& context, Conversation& conversation) {
  const std::string_view kept = context ? context.one_of({"auto", "current_turn", "all_turns"}) : "auto";
  if (kept == "all_turns") conversation.template_variables.emplace("preserve_thinking", true);
  if (kept != "current_turn") return;
  std::vector<Message>& messages = conversation.messages;
  const auto last_question =
      std::ranges::find(messages.rbegin(), messages.rend(), Role::kUser, &Message::role);
  for (auto earlier = last_question; earlier != messages.rend(); ++earlier) earlier->reasoning.clear();
}

void apply_changes(const Json& changes, ToolSet& tools, Conversation& conversation) {
  for (const Field& item : Field(changes).items()) {
    if (item["type"].text() != "configuration_update") {
      tools.define_all(item["tools"]);
      continue;
    }
    tools.update(item["tools"]);
    read_effort(item["reasoning"]["effort"], conversation.thinking);
    read_text_format(item["text"]["format"], conversation);
  }
}

void append_messages(const std::vector<Message>& messages, Conversation& conversation) {
  std::ranges::copy(messages, std::back_inserter(conversation.messages));
}

// A stored reply is read like one that the client has sent back, so both ways give the same tokens.
void replay(const Field& previous_id, ResponseStore& store, ToolSet& tools, Conversation& conversation) {
  const std::vector<ResponseStore::Entry> earlier = store.conversation(previous_id.text());
  if (earlier.empty()) {
    throw ApiError(
        400,
        fmt::format(
            "Previous response with id '{:.80}' not found. Responses are kept in RAM, and old ones make "
            "way for new. Send the whole conversation in 'input'.",
            previous_id.text()),
        previous_id.path(), "previous_response_not_found");
  }
  for (const ResponseStore::Entry& response : earlier) {
    append_messages(response->input, conversation);
    apply_changes(parse_json(response->changes), tools, conversation);
    const Json output = parse_json(response->output);
    HistoryReader reply(store);
    reply.read(Field(output));
    append_messages(reply.messages(), conversation);
  }
}

}  // namespace

Request read_request(const Field& body, ResponseStore& store) {
  refuse_unsupported(body, kUnsupportedResponseFields);
  refuse_unsupported(body["reasoning"], kUnsupportedReasoning);
  Request request;
  Conversation& conversation = request.conversation;
  conversation.fields.messages = "input";
  conversation.parallel_calls = body["parallel_tool_calls"].boolean_or(true);
  openai::read_reply_settings(body, conversation);
  read_text_format(body["text"]["format"], conversation);
  ToolSet tools;
  tools.define_all(body["tools"]);

  if (Message instructions = read_instructions(body); !instructions.content.empty()) {
    conversation.messages.push_back(std::move(instructions));
  }
  const Field previous_id = body["previous_response_id"];
  if (previous_id.is_set()) replay(previous_id, store, tools, conversation);
  HistoryReader input(store);
  input.read(previous_id.is_set() || !conversation.messages.empty() ? body["input"]
                                                                    : body["input"].required());
  append_messages(input.messages(), conversation);
  apply_changes(input.changes(), tools, conversation);
  if (conversation.messages.empty()) conversation.turn_of(Role::kUser);

  read_reasoning_context(body["reasoning"]["context"], conversation);
  request.tools = std::move(tools).offer(body["tool_choice"], conversation);
  request.record = {.previous_id = std::string(previous_id.text_or("")),
                    .input = std::move(input.messages()),
                    .changes = input.changes().dump()};
  for (Message& message : request.record.input) message.excuse_attachments();  // Only a new one is refused.
  return request;
}

bool drop_older_turns(std::vector<Message>& messages) {
  const auto first =
      std::ranges::find_if(messages, [](const Message& each) { return each.role != Role::kSystem; });
  std::vector<std::vector<Message>::iterator> later_turns;
  for (auto at = first; at != messages.end(); ++at) {
    if (at != first && at->role == Role::kUser) later_turns.push_back(at);
  }
  if (later_turns.empty()) return false;
  messages.erase(first, later_turns[(later_turns.size() - 1) / 2]);
  return true;
}

}  // namespace stoker::api::responses
