#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace stoker::jinja {

// What a chat template insists on. Templates do not declare this, so it is found by trying them.
struct TemplateHabits {
  bool shows_tools = true;
  bool shows_calls = true;  // And their results.
  bool takes_system_messages = true;
  bool keeps_later_system_messages = true;  // Renders them, and where they stand.
  bool needs_alternating_roles = false;
  bool needs_user_turn = false;             // Somewhere, and one that is not a tool's result.
  bool needs_user_turn_for_tools = false;   // It shows the tools in a user turn, which must precede a call.
  bool user_turn_rewrites_history = false;  // It then drops earlier reasoning, or moves the tools.
  bool needs_short_call_ids = false;        // Mistral's nine letters and digits.
  bool takes_one_call_per_turn = false;
  bool takes_one_text_per_call = false;    // Reasoning or content, but not both.
  bool needs_results_after_calls = false;  // It drops or refuses a result that stands elsewhere.
  bool refuses_channel_tags = false;       // In the assistant's own text.
  bool needs_object_arguments = false;
  bool needs_content_parts = false;  // It shows nothing of content that is a plain string.
  bool needs_tool_list = false;      // An empty one will do.
  bool needs_full_tools = false;  // With a description and parameters, which OpenAI's clients may leave out.
  bool needs_text_defaults = false;  // For a parameter that lists its choices.
};

// Renders messages and tools, given as JSON text; nothing if the template refuses them.
using TrialRender =
    std::function<std::optional<std::string>(std::string_view messages, std::string_view tools)>;

TemplateHabits observe_habits(const TrialRender& render);

// What to assume, one after the other, if the template refuses a history for a reason that no trial foresaw.
std::vector<TemplateHabits> stricter_habits(TemplateHabits observed);

}  // namespace stoker::jinja
