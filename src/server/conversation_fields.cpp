#include "server/conversation_fields.h"

#include <algorithm>

#include <fmt/core.h>

namespace stoker::api {
namespace {

constexpr size_t kMaxToolNameBytes = 256;
constexpr size_t kMaxTemplateVariables = 256;

}  // namespace

// Models write a name unquoted, or between quotes or brackets.
const std::string& read_tool_name(const Field& field) {
  const std::string& name = field.text();
  const auto is_delimiter = [](unsigned char c) {
    return c <= ' ' || std::string_view("\"\\<>[]{}").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (name.empty() || name.size() > kMaxToolNameBytes || std::ranges::any_of(name, is_delimiter)) {
    field.refuse(fmt::format("must have 1 to {} bytes, and no spaces, quotes, backslashes or brackets",
                             kMaxToolNameBytes));
  }
  return name;
}

bool can_be_called_directly(const Field& definition) {
  const std::vector<Field> callers = definition["allowed_callers"].items();
  return callers.empty() ||
         std::ranges::any_of(callers, [](const Field& caller) { return caller.text() == "direct"; });
}

ToolChoice read_tool_mode(const Field& mode) {
  const std::string_view name = mode.one_of({"auto", "none", "required"});
  if (name == "auto") return ToolChoice::kAuto;
  return name == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
}

Tool read_tool(const Field& definition, const Field& parameters) {
  return {.name = read_tool_name(definition["name"]),
          .description = std::string(definition["description"].text_or("")),
          .parameters = parameters.is_set() ? parameters.object() : Json(),
          .is_strict = definition["strict"].boolean_or(false)};
}

std::string read_arguments(const Field& arguments) {
  return arguments && !arguments.is_text() ? arguments.json().dump() : std::string(arguments.text_or(""));
}

std::string_view read_image_url(const Field& image_url) {
  const Field url = image_url.is_object() ? image_url["url"] : image_url;
  return url.is_text() ? std::string_view(url.text()) : "";
}

void read_answer_schema(const Field& schema, Conversation& conversation) {
  conversation.answer_schema = schema ? schema.object() : Json{{"type", "object"}};
  conversation.fields.answer_schema = schema.path();
}

void read_effort(const Field& effort, Thinking& thinking) {
  if (!effort) return;
  thinking.is_enabled = effort.text() != "none";
  if (*thinking.is_enabled) thinking.effort = effort.text();
}

void read_template_variables(const Field& body, Conversation& conversation) {
  for (const auto& [name, value] : body["chat_template_kwargs"].members(kMaxTemplateVariables)) {
    if (value) conversation.template_variables[std::string(name)] = value.json();
  }
}

}  // namespace stoker::api
