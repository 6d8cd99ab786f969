#include "generate/conversation.h"

#include <utility>

#include <fmt/core.h>

#include "text/chat_template.h"

namespace stoker {
namespace {

void append_line(std::string& text, std::string_view line) {
  if (!text.empty() && !line.empty()) text += '\n';
  text += line;
}

}  // namespace

void Message::add_text(std::string_view text) { append_line(content, text); }

void Message::add_reasoning(std::string_view text) { append_line(reasoning, text); }

void Message::add_attachment(Attachment part) {
  if (role != Role::kUser && role != Role::kTool)
    return add_text(placeholder_for_attachment("this turn can hold only text"));
  add_text({&kImageMark, 1});
  attachments.push_back(std::move(part));
}

void Message::add_image(std::string type, std::string field, std::string_view data) {
  add_attachment({std::move(type), std::move(field), std::make_shared<const std::string>(data)});
}

void Message::excuse_attachments() {
  for (Attachment& attachment : attachments) attachment.may_be_refused = false;
}

// It leaves out the type, since each API has its own word for the same thing.
std::string placeholder_for_attachment(std::string_view reason) {
  return fmt::format("[An image or file was left out here, because {}.]", reason);
}

Message& Conversation::turn_of(Role role) {
  if (messages.empty() || messages.back().role != role) messages.push_back({.role = role});
  return messages.back();
}

}  // namespace stoker
