#include "server/anthropic/content.h"

#include <fmt/core.h>

namespace stoker::api::anthropic {
namespace {

bool is_for_the_model(std::string_view key) {
  return key != "type" && key != "cache_control" && !key.starts_with("encrypted_");
}

// Each built-in tool has its own shape of result, and new ones keep coming. All read well enough as lines of
// "key: value".
void read_record(std::string_view key, const Field& value, Message& message) {
  if (!value) return;
  if (value.is_list()) {
    for (const Field& item : value.items()) read_record(key, item, message);
  } else if (!value.is_object()) {
    message.add_text(fmt::format("{}: {}", key, value.is_text() ? value.text() : value.json().dump()));
  } else if (const std::string_view type = value["type"].text_or("");
             type == "text" || type == "image" || type == "document") {
    read_block(value, message);
  } else if (const std::string_view file = value["file_type"].text_or("text"); file != "text") {
    message.add_attachment({std::string(file), value.path()});
  } else {
    for (const auto& [name, member] : value.members(kNoLimit)) {
      if (is_for_the_model(name)) read_record(name, member, message);
    }
  }
}

void read_document(const Field& document, Message& message) {
  message.add_text(document["title"].text_or(""));
  message.add_text(document["context"].text_or(""));
  const Field source = document["source"];
  const std::string& type = source["type"].text();
  if (type == "text") return message.add_text(source["data"].text());
  if (type == "content") return read_content(source["content"], message);
  message.add_attachment({"document", document.path()});
}

}  // namespace

std::vector<Field> blocks_of(const Field& content) {
  if (content && !content.is_list()) content.refuse("must be a string or a list of content blocks");
  return content.items();
}

void read_block(const Field& block, Message& message) {
  const std::string& type = block["type"].text();
  if (type == "text") {
    message.add_text(block["text"].text());
  } else if (type == "image") {
    const Field source = block["source"];
    message.add_image(type, block.path(),
                      source.is_object() && source["data"].is_text() ? source["data"].text_or("") : "");
  } else if (type == "document") {
    read_document(block, message);
  } else if (type == "search_result") {
    message.add_text(block["title"].text_or(""));
    message.add_text(block["source"].text());
    read_content(block["content"], message);
  } else if (type == "tool_reference") {
    message.add_text(block["tool_name"].text());
  } else if (type == "browser_state") {
    read_record(type, block, message);
  } else {
    message.add_attachment({type, block.path()});
  }
}

void read_content(const Field& content, Message& message) {
  if (content.is_text()) return message.add_text(content.text());
  for (const Field& block : blocks_of(content)) read_block(block, message);
}

Message read_result(const Field& block) {
  Message result{.role = Role::kTool, .tool_call_id = block["tool_use_id"].text()};
  const Field content = block["content"];
  if (block["type"].text() == "tool_result" || content.is_text()) {
    read_content(content, result);
  } else {
    read_record("content", content, result);
  }
  const std::string_view status = block["status"].text_or("");
  if (block["is_error"].boolean_or(false) || status == "failed") result.content.insert(0, "Error: ");
  if (status == "running") result.content.insert(0, "Still running: ");
  return result;
}

}  // namespace stoker::api::anthropic
