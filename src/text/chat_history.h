#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/arena.h"

// Fits the messages that API clients send to what a chat template takes. Used by ChatTemplate only.
namespace stoker::jinja {

// What a template insists on, which it only tells by being tried.
struct TemplateHabits {
  bool shows_tools = true;
  bool takes_system_messages = true;
  bool keeps_later_system_messages = true;  // Renders them, and where they stand.
  bool needs_alternating_roles = false;
  bool needs_short_call_ids = false;  // Mistral's nine letters and digits.
  bool takes_one_call_per_turn = false;
  bool needs_object_arguments = false;
  bool needs_tool_list = false;   // An empty one will do.
  bool needs_full_tools = false;  // With a description and parameters, which OpenAI's clients may leave out.
};

// Renders messages and tools, given as JSON text; nothing if the template refuses them.
using TrialRender =
    std::function<std::optional<std::string>(std::string_view messages, std::string_view tools)>;

TemplateHabits observe_habits(const TrialRender& render);

// Throws Error, naming the message, for content that is not text.
Value adapt_history(Arena& arena, const Value& messages, const Value& tools, const TemplateHabits& habits);

Value adapt_tools(Arena& arena, const Value& tools, const TemplateHabits& habits);

}  // namespace stoker::jinja
