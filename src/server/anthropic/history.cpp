#include "server/anthropic/history.h"

#include <algorithm>

#include "server/anthropic/content.h"
#include "server/conversation_fields.h"
#include "server/signature.h"

namespace stoker::api::anthropic {
namespace {

// Claude Code starts its system prompt with such a line. It differs in each request, and would spoil the
// cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header";

Message read_system_prompt(const Field& system) {
  Message message{.role = Role::kSystem};
  read_content(system, message);
  std::string& text = message.content;
  if (text.starts_with(kBillingHeader)) text.erase(0, text.find_first_not_of("\r\n", text.find('\n')));
  return message;
}

// Turns of one role in a row become one message, and each tool's result a message of its own.
class HistoryReader {
 public:
  HistoryReader(Conversation& conversation, ToolSet& tools)
      : conversation_(conversation), tools_(tools), opening_messages_(conversation.messages.size()) {}

  void read_system_turn(const Field& turn, bool precedes_user_turn) {
    Thinking& thinking = conversation_.thinking;
    if (const Field effort = turn["output_config"]["effort"]) thinking.effort = effort.text();
    Message note{.role = Role::kSystem};
    const Field content = turn["content"];
    if (content.is_text()) {
      note.add_text(content.text());
    } else {
      for (const Field& block : blocks_of(content)) {
        is_tool_change(block["type"].text()) ? tools_.apply_change(block) : read_block(block, note);
      }
    }
    const Field clear_at = turn["clear_at"];
    const bool is_temporary = clear_at && clear_at.one_of({"never", "next_user_message"}) != "never";
    if (note.content.empty() || (is_temporary && precedes_user_turn)) return;
    conversation_.turn_of(Role::kSystem).add_text(note.content);
  }

  void read_spoken_turn(Role role, const Field& content) {
    // A turn that was refused for an image stays in the history. The next one must not be refused with it.
    if (!conversation_.messages.empty()) conversation_.messages.back().excuse_attachments();
    if (role == Role::kUser) content.required();
    if (content.is_text() || blocks_of(content).empty())
      return read_content(content, conversation_.turn_of(role));
    for (const Field& block : content.items()) read_turn_block(role, block);
  }

 private:
  static bool is_tool_change(std::string_view type) {
    return type == "tool_addition" || type == "tool_removal";
  }

  // The tools that Anthropic's server has run have their own types, such as `server_tool_use` and
  // `web_search_tool_result`. To the model they are calls and results like any other.
  void read_turn_block(Role role, const Field& block) {
    const std::string& type = block["type"].text();
    if (type == "thinking") {
      const std::string_view shown = block["thinking"].text_or("");
      conversation_.turn_of(Role::kAssistant)
          .add_reasoning(shown.empty() ? omitted_thinking_in(block["signature"].text_or(""))
                                       : std::string(shown));
    } else if (type.ends_with("tool_use")) {
      conversation_.turn_of(Role::kAssistant)
          .tool_calls.push_back({block["id"].text(), block["name"].text(), read_arguments(block["input"])});
    } else if (type.ends_with("tool_result")) {
      conversation_.messages.push_back(read_result(block));
      load_tools_found_by(block["content"]);
    } else if (type == "compaction") {
      read_compaction(block);
    } else if (is_tool_change(type)) {
      tools_.apply_change(block);
    } else if (type != "redacted_thinking" && type != "fallback" && type != "mcp_tool_listing") {
      read_block(block, conversation_.turn_of(role));
    }
  }

  void load_tools_found_by(const Field& content) {
    if (content.is_text()) return;
    for (const Field& part : (content.is_object() ? content["tool_references"] : content).items()) {
      if (part["type"].text_or("") == "tool_reference") tools_.load(part["tool_name"].text());
    }
  }

  // The summary stands for all turns before it. A compaction that failed has none.
  void read_compaction(const Field& block) {
    for (const Field& change : block["tool_changes"].items()) tools_.apply_change(change);
    if (!block["content"].is_set()) return;
    conversation_.messages.resize(opening_messages_);
    conversation_.turn_of(Role::kUser).add_text(block["content"].text());
  }

  Conversation& conversation_;
  ToolSet& tools_;
  const size_t opening_messages_;  // The system prompt, if there is one.
};

// A last assistant turn is the start of the reply.
void find_begun_reply(Conversation& conversation) {
  const Message& last = conversation.messages.back();
  if (last.role != Role::kAssistant || !last.tool_calls.empty()) return;
  conversation.continue_final_message = !last.content.empty();
  const bool is_empty = last.content.empty() && last.reasoning.empty();
  if (is_empty && conversation.messages.size() > 1) conversation.messages.pop_back();
}

}  // namespace

void read_history(const Field& body, Conversation& conversation, ToolSet& tools) {
  if (Message system = read_system_prompt(body["system"]); !system.content.empty()) {
    conversation.messages.push_back(std::move(system));
  }
  body["messages"].first();
  const std::vector<Field> turns = body["messages"].items();
  auto user_turns_left =
      std::ranges::count_if(turns, [](const Field& turn) { return turn["role"].text() == "user"; });
  HistoryReader reader(conversation, tools);
  for (const Field& turn : turns) {
    const std::string_view role = turn["role"].one_of({"user", "assistant", "system"});
    if (role == "user") --user_turns_left;
    if (role == "system") {
      reader.read_system_turn(turn, user_turns_left > 0);
    } else {
      reader.read_spoken_turn(role == "user" ? Role::kUser : Role::kAssistant, turn["content"]);
    }
  }
  if (conversation.messages.empty()) conversation.turn_of(Role::kUser);
  find_begun_reply(conversation);
}

}  // namespace stoker::api::anthropic
