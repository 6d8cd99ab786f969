#pragma once

#include "generate/conversation.h"
#include "server/json/field.h"

// The parts of a conversation that all wire formats spell alike, wherever each keeps them.
namespace stoker::api {

constexpr size_t kMaxTools = 4096;

const std::string& read_tool_name(const Field& field);

// By `allowed_callers`. The other callers are built-in tools that run code.
bool can_be_called_directly(const Field& definition);

// "auto", "none" or "required".
ToolChoice read_tool_mode(const Field& mode);

// From an object with `name`, `description` and `strict`. Nothing else of it reaches the prompt, so that
// cache markers and the like never change its tokens.
Tool read_tool(const Field& definition, const Field& parameters);

// Of a call in a history, as JSON text. Clients give them as that or as an object.
std::string read_arguments(const Field& arguments);

// OpenAI's `image_url`: a string, or an object with `url`. Empty if there is neither, as for a file's id.
std::string_view read_image_url(const Field& image_url);

// An absent schema stands for any object.
void read_answer_schema(const Field& schema, Conversation& conversation);

// As OpenAI means it: "none" turns thinking off, and any other level turns it on.
void read_effort(const Field& effort, Thinking& thinking);

// From `chat_template_kwargs`.
void read_template_variables(const Field& body, Conversation& conversation);

}  // namespace stoker::api
