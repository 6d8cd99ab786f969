#include "server/openai/history.h"

#include "server/conversation_fields.h"

namespace stoker::api::openai {
namespace {

Role read_role(const Field& field) {
  const std::string_view role =
      field.one_of({"system", "developer", "user", "assistant", "tool", "function"});
  if (role == "user") return Role::kUser;
  if (role == "assistant") return Role::kAssistant;
  return role == "tool" || role == "function" ? Role::kTool : Role::kSystem;
}

// vLLM's clients give a string, and Mistral's a list of text parts.
void read_thinking_part(const Field& thinking, Message& message) {
  if (thinking.is_text()) return message.add_reasoning(thinking.text());
  for (const Field& part : thinking.items()) message.add_reasoning(part["text"].text_or(""));
}

void read_part(const Field& part, Message& message) {
  if (part.is_text()) return message.add_text(part.text());
  const std::string& type = part["type"].text();
  if (type == "text" || type == "input_text" || type == "output_text") {
    message.add_text(part["text"].text());
  } else if (type == "refusal") {
    message.add_text(part["refusal"].text());
  } else if (type == "thinking") {
    read_thinking_part(part["thinking"], message);
  } else if (type == "reasoning") {
    message.add_reasoning(part["text"].text_or(""));
  } else if (type == "image_url" || type == "input_image") {
    message.add_image(type, part.path(), read_image_url(part["image_url"]));
  } else if (type != "redacted_thinking") {
    message.add_attachment({type, part.path()});
  }
}

void read_content(const Field& content, Message& message) {
  if (content.is_text()) return message.add_text(content.text());
  if (content && !content.is_list()) content.refuse("must be a string or a list of text parts");
  for (const Field& part : content.items()) read_part(part, message);
}

ToolCall read_function_call(std::string_view id, const Field& function) {
  return {std::string(id), function["name"].text(), read_arguments(function["arguments"])};
}

ToolCall read_call(const Field& call) {
  const std::string_view id = call["id"].text_or("");
  const Field custom = call["custom"];
  if (!custom) return read_function_call(id, call["function"]);
  return {std::string(id), custom["name"].text(), Json{{"input", custom["input"].text()}}.dump()};
}

void read_reply(const Field& fields, Message& message) {
  // A reply has its reasoning under several names, and clients may send all of them back.
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
    if (message.reasoning.empty() && fields[key].is_text()) message.reasoning = fields[key].text();
  }
  message.add_text(fields["refusal"].text_or(""));
  if (fields["audio"]) message.add_attachment({"audio", fields["audio"].path()});
  for (const Field& call : fields["tool_calls"].items()) message.tool_calls.push_back(read_call(call));
  // The older form of a call has no id, and neither has its result.
  if (const Field function = fields["function_call"]; function.is_set() && message.tool_calls.empty()) {
    message.tool_calls.push_back(read_function_call("", function));
  }
}

Message read_message(const Field& fields) {
  Message message{.role = read_role(fields["role"])};
  message.name = fields["name"].text_or("");
  if (message.role == Role::kSystem || message.role == Role::kUser) fields["content"].required();
  read_content(fields["content"], message);
  if (message.role == Role::kAssistant) read_reply(fields, message);
  if (message.role == Role::kTool) message.tool_call_id = fields["tool_call_id"].text_or("");
  return message;
}

}  // namespace

std::vector<Message> read_messages(const Field& messages) {
  messages.first();
  std::vector<Message> history;
  for (const Field& message : messages.items()) history.push_back(read_message(message));
  return history;
}

}  // namespace stoker::api::openai
