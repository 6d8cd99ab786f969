#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "text/marked_text.h"
#include "text/reasoning_effort.h"

namespace stoker {

class Checkpoint;

// The spellings that a template knows as `bos_token` and `eos_token`.
struct TemplateTokens {
  std::string bos;
  std::string eos;
};

// Stands for an image in a message's content. No UTF-8 text has this byte.
constexpr char kImageMark = '\xff';

// The arguments of `apply_chat_template` in transformers. Borrows the JSON for the time of one call.
struct ChatInput {
  const nlohmann::ordered_json* messages = nullptr;  // An array of objects; required.
  const nlohmann::ordered_json* tools = nullptr;     // An array, in OpenAI's shape.
  const nlohmann::ordered_json* kwargs = nullptr;    // An object of further variables: `enable_thinking`.
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // Ends the prompt inside the last message; adds no generation prompt.
  bool has_images = false;  // Then content with a kImageMark reaches the template as a list of parts.
};

// A model's Jinja chat template. Immutable and cheap to copy, so any thread may render.
class ChatTemplate {
 public:
  // All three throw Error for a template that cannot be read, naming the construct and its line.
  ChatTemplate(std::string_view source, TemplateTokens tokens);
  static ChatTemplate from_file(const std::filesystem::path& path, TemplateTokens tokens);
  static std::optional<ChatTemplate> from_checkpoint(const Checkpoint& checkpoint, TemplateTokens tokens);

  // The text that transformers renders, with every string of `input` marked as the request's. It holds
  // the BOS token if the model wants one, so tokenise it without adding any.
  // Throws Error, which is the request's fault: the template refused the conversation or a limit was passed.
  MarkedText render(const ChatInput& input) const;

  // As `render`, for a history in any order and shape that clients send, which few templates take as it is.
  // Content is a string or null. A call's `arguments` may be JSON text, and its id may have any form.
  // docs/internals/chat-templates.md lists what is adapted.
  MarkedText render_api_messages(const ChatInput& input) const;

  const EffortLevels& efforts() const;

  // If not, `render_api_messages` describes them, and asks for calls in Hermes's form.
  bool shows_tools() const;

  // The text of the template that renders conversations with tools.
  std::string_view source() const;

 private:
  struct Content;
  explicit ChatTemplate(std::shared_ptr<const Content> content);

  std::shared_ptr<const Content> content_;
};

}  // namespace stoker
