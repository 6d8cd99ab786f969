#include "server/anthropic/request.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace stoker::api::anthropic {
namespace {

// Claude Code starts its system prompt with such a line. It differs in each request, and would spoil the
// cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header";

void add_line(std::string& text, std::string_view line) {
  if (!text.empty() && !line.empty()) text += '\n';
  text += line;
}

std::vector<Field> blocks_of(const Field& content) {
  if (content && !content.is_list()) content.refuse("must be a string or a list of content blocks");
  return content.items();
}

std::string read_text(const Field& content);

// The text that stands for a block in the prompt.
std::string read_block(const Field& block) {
  const std::string& type = block["type"].text();
  if (type == "text") return block["text"].text();
  if (type == "tool_reference") return block["tool_name"].text();
  std::string text(block["title"].text_or(""));
  const Field source = block["source"];
  if (type == "search_result") {
    add_line(text, source.text());
    add_line(text, read_text(block["content"]));
  } else if (type == "document" && (source["type"].text() == "text" || source["type"].text() == "content")) {
    add_line(text, block["context"].text_or(""));
    add_line(text, read_text(source[source["type"].text() == "text" ? "data" : "content"]));
  } else {
    block.refuse(fmt::format("is of type '{:.40}', but this model reads only text", type));
  }
  return text;
}

std::string read_text(const Field& content) {
  if (content.is_text()) return content.text();
  std::string text;
  for (const Field& block : blocks_of(content)) add_line(text, read_block(block));
  return text;
}

std::string read_system_prompt(const Field& system) {
  std::string text = read_text(system);
  if (text.starts_with(kBillingHeader)) text.erase(0, text.find_first_not_of("\r\n", text.find('\n')));
  return text;
}

// Anthropic's turns as OpenAI's messages. Turns of one role in a row are one message, and each tool result is
// a message of its own.
class History {
 public:
  void add_text(std::string_view role, std::string_view text) { add_line(text_of(role, "content"), text); }

  void add_turn(const Field& turn) {
    const std::string_view role = turn["role"].one_of({"user", "assistant", "system"});
    const Field content = turn["content"];
    if (content.required().is_text() || !content.is_set()) return add_text(role, read_text(content));
    for (const Field& block : blocks_of(content)) add_block(role, block);
    if (messages_.empty()) message_of(role);
  }

  bool ends_inside_reply() const {
    const Json& last = messages_.back();
    const auto& text = last["content"].get_ref<const std::string&>();
    return last["role"] == "assistant" && !text.empty() && !last.contains("tool_calls");
  }

  Json finish() && {
    if (messages_.size() > 1 && messages_.back() == Json{{"role", "assistant"}, {"content", ""}}) {
      messages_.erase(messages_.size() - 1);  // An empty start of a reply is no start.
    }
    return std::move(messages_);
  }

 private:
  void add_block(std::string_view role, const Field& block) {
    const std::string& type = block["type"].text();
    if (role == "assistant" && type == "thinking") {
      add_line(text_of(role, "reasoning_content"), block["thinking"].text());
    } else if (role == "assistant" && type == "tool_use") {
      const Json function{{"name", block["name"].text()}, {"arguments", block["input"].object()}};
      message_of(role)["tool_calls"].push_back(
          {{"id", block["id"].text()}, {"type", "function"}, {"function", function}});
    } else if (role == "user" && type == "tool_result") {
      const std::string prefix = block["is_error"].boolean_or(false) ? "Error: " : "";
      messages_.push_back({{"role", "tool"},
                           {"tool_call_id", block["tool_use_id"].text()},
                           {"content", prefix + read_text(block["content"])}});
    } else if (type == "thinking" || type == "tool_use" || type == "tool_result") {
      block.refuse(fmt::format("is of type '{}', which has no place in a turn of role '{}'", type, role));
    } else if (type != "redacted_thinking") {
      add_text(role, read_block(block));
    }
  }

  Json& message_of(std::string_view role) {
    if (messages_.empty() || messages_.back()["role"].get_ref<const std::string&>() != role) {
      messages_.push_back({{"role", role}, {"content", ""}});
    }
    return messages_.back();
  }

  std::string& text_of(std::string_view role, const char* key) {
    return message_of(role).emplace(key, "").first->get_ref<std::string&>();
  }

  Json messages_ = Json::array();
};

void read_history(const Field& body, Conversation& conversation) {
  History history;
  if (const std::string system = read_system_prompt(body["system"]); !system.empty()) {
    history.add_text("system", system);
  }
  body["messages"].first();
  for (const Field& turn : body["messages"].items()) history.add_turn(turn);
  conversation.input.continue_final_message = history.ends_inside_reply();
  conversation.set_messages(std::move(history).finish());
}

void read_tools(const Field& body, Conversation& conversation) {
  for (const Field& tool : body["tools"].items(kMaxTools)) {
    if (const std::string_view type = tool["type"].text_or("custom"); type != "custom") {
      tool.refuse(
          fmt::format("is Anthropic's built-in '{:.40}'. Only tools with an 'input_schema' work", type));
    }
    conversation.add_tool(tool["name"], tool["description"], tool["input_schema"].required());
  }
  const Field choice = body["tool_choice"];
  if (!choice) return;
  ReplyDemands& demands = conversation.demands;
  const std::string_view type = choice["type"].one_of({"auto", "any", "tool", "none"});
  if (type == "none") demands.tool_choice = ToolChoice::kNone;
  if (type == "any") demands.tool_choice = ToolChoice::kRequired;
  if (type == "tool") {
    demands.tool_choice = ToolChoice::kNamed;
    demands.tool_name = choice["name"].text();
  }
  demands.parallel_calls = !choice["disable_parallel_tool_use"].boolean_or(false);
}

}  // namespace

Conversation read_conversation(const Field& body) {
  if (body["mcp_servers"].is_set()) body["mcp_servers"].refuse("is not supported");
  Conversation conversation;
  read_history(body, conversation);
  read_tools(body, conversation);

  // `output_format` is the older name.
  const Field format = body["output_format"] ? body["output_format"] : body["output_config"]["format"];
  if (format) {
    format["type"].one_of({"json_schema"});
    conversation.set_answer_schema(format["schema"].required());
  }
  // Clients that ask for no thinking take the first block for the answer.
  conversation.set_thinking(body["thinking"] && body["thinking"]["type"].text() != "disabled");
  conversation.set_variables(body["chat_template_kwargs"]);
  return conversation;
}

}  // namespace stoker::api::anthropic
