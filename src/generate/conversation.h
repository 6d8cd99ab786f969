#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "text/reply/syntax.h"

// A chat in the terms that every API maps to. Only what these types hold reaches the prompt, so equal values
// render to equal tokens, whichever API they came from.
namespace stoker {

enum class Role { kSystem, kUser, kAssistant, kTool };

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // JSON text, or whatever a call that was cut short has left of it.
};

// A part of a message that is not text.
struct Attachment {
  std::string type;   // The client's word for it.
  std::string field;  // Where it stands in the request.
  // Set for an image: a data URL or base64, or whatever else the client gave in their place.
  std::shared_ptr<const std::string> image;
  // One that the model cannot read is refused if the user has just sent it, and is a placeholder from then
  // on.
  bool may_be_refused = true;
};

struct Message {
  Role role = Role::kUser;
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
  std::string tool_call_id;  // Of the call that a tool's result answers.
  std::string name;          // Of the speaker or the tool. May be empty.
  // Those of a user or a tool. For each, `content` has a kImageMark. Other roles get a placeholder at once.
  std::vector<Attachment> attachments;

  // Both put a line break between the parts of the content.
  void add_text(std::string_view text);
  void add_attachment(Attachment part);

  void add_image(std::string type, std::string field, std::string_view data);
  void excuse_attachments();  // None of those so far will be refused.

  void add_reasoning(std::string_view text);
};

struct Tool {
  std::string name;
  std::string description;
  nlohmann::ordered_json parameters;  // A JSON schema, or null for a tool without parameters.
  bool is_strict = false;             // Its calls must be valid under the schema.
};

struct Thinking {
  std::optional<bool> is_enabled;  // If not set, the template decides.
  std::string effort;              // From "minimal" to "max", or empty for the template's default.
  std::optional<int> budget;       // In tokens.
  bool is_shown = true;            // Otherwise the model thinks, but the reply leaves it out.
};

// For an attachment that the model cannot read. The reason goes on from "because".
std::string placeholder_for_attachment(std::string_view reason);

// What a request calls its parts, so that errors can name them.
struct FieldNames {
  std::string messages = "messages";
  std::string answer_schema = "response_format";
};

struct Conversation {
  std::vector<Message> messages;

  std::vector<Tool> tools;
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string chosen_tool;  // With kNamed.
  bool parallel_calls = true;

  std::optional<nlohmann::ordered_json> answer_schema;  // An answer that is no call is JSON under it.
  Thinking thinking;

  // An object. They win over the variables that `thinking` sets.
  nlohmann::ordered_json template_variables = nlohmann::ordered_json::object();
  bool add_generation_prompt = true;
  bool continue_final_message = false;
  std::optional<bool> add_special_tokens;  // If not set, the model's files decide whether BOS is added.

  FieldNames fields;

  // The last message if it has this role, and otherwise a new one. For APIs that send a turn in pieces.
  Message& turn_of(Role role);
};

}  // namespace stoker
