#include "server/responses/history.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "base/units.h"
#include "server/api_error.h"
#include "server/conversation_fields.h"
#include "server/responses/ids.h"
#include "server/responses/tools.h"
#include "server/signature.h"

namespace stoker::api::responses {
namespace {

constexpr std::string_view kLostPart = "[An earlier part of this conversation is no longer available.]";

// A reference is a few bytes that stand for a reply of any size.
constexpr size_t kMaxReferredBytes = 16 * kMiB;

// Where the tools that OpenAI's server has run keep their results.
constexpr auto kResultKeys =
    std::to_array<std::string_view>({"output", "outputs", "result", "results", "error"});
constexpr auto kBookkeepingKeys =
    std::to_array<std::string_view>({"type", "id", "call_id", "status", "caller"});

bool is_media(const Field& part) {
  const std::string_view type = part["type"].text_or("");
  return type.starts_with("input_") || type.starts_with("image") || type.ends_with("screenshot") ||
         part["frames"] || part["audio"];
}

// Built-in tools each have their own shape of result, and new ones keep coming. All read well enough as JSON.
void read_parts(const Field& content, Message& message) {
  if (content.is_text()) return message.add_text(content.text());
  for (const Field& part : content.is_object() ? std::vector{content} : content.items()) {
    if (!part.is_object()) {
      read_parts(part, message);
    } else if (const Field text = part["text"] ? part["text"] : part["refusal"]) {
      message.add_text(text.text());
    } else if (part["image_url"] || part["type"].text_or("") == "input_image") {
      message.add_image(std::string(part["type"].text_or("image")), part.path(),
                        read_image_url(part["image_url"]));
    } else if (message.role != Role::kTool || is_media(part)) {
      message.add_attachment({std::string(part["type"].text_or("media")), part.path()});
    } else {
      message.add_text(part.json().dump());
    }
  }
}

std::string call_id_of(const Field& item) {
  return std::string(item["call_id"].text_or(item["id"].text_or("")));
}

std::string arguments_of_built_in(const Field& call) {
  if (call["arguments"]) return read_arguments(call["arguments"]);
  Json arguments = Json::object();
  for (const auto& [key, value] : call.members(kMaxTools)) {
    const bool is_argument =
        std::ranges::count(kResultKeys, key) + std::ranges::count(kBookkeepingKeys, key) == 0;
    if (is_argument && value) arguments[std::string(key)] = value.json();
  }
  return arguments.dump();
}

}  // namespace

void HistoryReader::read(const Field& input) {
  if (input.is_text()) return conversation_.turn_of(Role::kUser).add_text(input.text());
  if (input && !input.is_list()) input.refuse("must be a string or a list of items");
  for (const Field& item : input.items()) read_item(item);
}

// Items of other types, such as an MCP server's list of tools, hold nothing for the model.
void HistoryReader::read_item(const Field& item) {
  const std::string_view type =
      item["type"].text_or(item["role"] || !item["id"] ? "message" : "item_reference");
  if (type == "additional_tools" || type == "configuration_update" || type == "tool_search_output") {
    changes_.push_back(item.json());
  }
  if (type == "message") {
    read_message(item);
  } else if (type == "reasoning") {
    read_reasoning(item);
  } else if (type.ends_with("_call") || type == "program") {
    read_call(item, type);
  } else if (type.ends_with("_output")) {
    read_call_output(item);
  } else if (type == "item_reference") {
    read_reference(item["id"].text());
  } else if (type == "compaction") {  // Only OpenAI can decrypt its summary.
    conversation_.turn_of(Role::kUser).add_text(kLostPart);
  } else if (type == "current_time_reminder") {
    conversation_.turn_of(Role::kSystem).add_text("The time is " + item["current_time"].text());
  }
}

// A reply comes back as several items: its reasoning, its text and its calls.
void HistoryReader::read_message(const Field& item) {
  const std::string_view role = item["role"].one_of({"user", "assistant", "system", "developer"});
  if (role == "assistant") return read_parts(item["content"], conversation_.turn_of(Role::kAssistant));
  messages().push_back({.role = role == "user" ? Role::kUser : Role::kSystem});
  read_parts(item["content"].required(), messages().back());
}

// Each client sends back the form that it has asked for, and some send several.
void HistoryReader::read_reasoning(const Field& item) {
  Message thought{.role = Role::kAssistant};
  read_parts(item["content"], thought);
  if (thought.content.empty()) thought.content = omitted_thinking_in(item["encrypted_content"].text_or(""));
  if (thought.content.empty()) read_parts(item["summary"], thought);
  if (!thought.content.empty()) conversation_.turn_of(Role::kAssistant).add_reasoning(thought.content);
}

void HistoryReader::read_call(const Field& item, std::string_view type) {
  const std::string name =
      item["name"] ? flat_name_of(item) : std::string(type.substr(0, type.rfind("_call")));
  const std::string arguments = type == "custom_tool_call" ? Json{{"input", item["input"].text()}}.dump()
                                : type == "function_call"  ? read_arguments(item["arguments"])
                                                           : arguments_of_built_in(item);
  conversation_.turn_of(Role::kAssistant).tool_calls.push_back({call_id_of(item), name, arguments});
  // A call that no other item can refer to holds its own result.
  if (!item["call_id"] && type != "function_call" && type != "tool_search_call") read_call_output(item);
}

void HistoryReader::read_call_output(const Field& item) {
  Message result{.role = Role::kTool, .tool_call_id = call_id_of(item)};
  if (item["type"].text() == "image_generation_call") {
    result.add_image("image", item.path(), read_image_url(item["result"]));
  } else {
    for (const std::string_view key : kResultKeys) read_parts(item[key], result);
  }
  for (const Field& found : item["tools"].items(kMaxTools)) {
    result.add_text(fmt::format("Now available: {}", found["name"].text_or(found["type"].text_or(""))));
  }
  messages().push_back(std::move(result));
}

// The store forgets, at the latest on a restart. To refuse the reference would then end the conversation for
// good.
void HistoryReader::read_reference(const std::string& id) {
  if (const ResponseStore::Entry response = store_.find(response_id_of_item(id))) {
    referred_bytes_ += response->output.size();
    if (referred_bytes_ > kMaxReferredBytes) {
      throw ApiError(
          400,
          fmt::format("'input' refers to more than {} of earlier replies.", format_size(kMaxReferredBytes)),
          "input");
    }
    const Json output = parse_json(response->output);
    for (const Field& item : Field(output).items()) {
      if (item["id"].text() == id) return read_item(item);
    }
  }
  if (!id.starts_with("rs_")) conversation_.turn_of(Role::kAssistant).add_text(kLostPart);
}

}  // namespace stoker::api::responses
