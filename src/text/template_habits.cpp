#include "text/template_habits.h"

#include <initializer_list>

#include <fmt/format.h>

namespace stoker::jinja {
namespace {

// The words between @ signs mark what a trial looks for in the output.
constexpr std::string_view kTrialTools = R"([{"type": "function", "function": {"name": "@tool@",
    "description": "", "parameters": {"type": "object", "properties": {}}}}])";
constexpr std::string_view kTrialToolsWithDefault = R"([{"type": "function", "function": {"name": "f",
    "description": "", "parameters": {"type": "object", "properties":
    {"n": {"type": "integer", "description": "", "enum": [1], "default": 1}}}}}])";
constexpr std::string_view kTrialResult =
    R"({"role": "tool", "tool_call_id": "abc123XYZ", "name": "@call@", "content": "@result@"})";

std::string trial_turn(std::string_view role, std::string_view content) {
  return fmt::format(R"({{"role": "{}", "content": "{}"}})", role, content);
}

std::string trial_call(std::string_view id = "abc123XYZ", std::string_view arguments = "{}") {
  return fmt::format(
      R"({{"id": "{}", "type": "function", "function": {{"name": "@call@", "arguments": {}}}}})", id,
      arguments);
}

std::string trial_turn_with(std::string_view calls, std::string_view content = "") {
  return fmt::format(
      R"({{"role": "assistant", "content": "{}", "reasoning_content": "Hm.", "tool_calls": [{}]}})", content,
      calls);
}

class Trials {
 public:
  explicit Trials(const TrialRender& render) : render_(render) {}

  TemplateHabits observe() const {
    const bool shows_tools = shows(render({user_}, kTrialTools), "@tool@");
    const bool takes_call = takes_calls(trial_call());
    return {
        .shows_tools = shows_tools,
        .shows_calls = shows_tools,
        .takes_system_messages = shows(render({trial_turn("system", "@first@"), user_}), "@first@"),
        .keeps_later_system_messages = keeps_later_system_messages(),
        .needs_alternating_roles = !render({user_, user_}),
        .needs_user_turn = !render({trial_turn("system", "Hello")}),
        .needs_user_turn_for_tools = shows_tools && needs_user_turn_for_tools(),
        .user_turn_rewrites_history = shows_tools && user_turn_rewrites_history(),
        .needs_short_call_ids = takes_call && !takes_calls(trial_call("call_0123456789")),
        .takes_one_call_per_turn = takes_call && takes_one_call_per_turn(),
        .takes_one_text_per_call = takes_call && takes_one_text_per_call(),
        .needs_results_after_calls = shows(render({user_, call_, kTrialResult}), "@result@") &&
                                     !shows(render({user_, kTrialResult}), "@result@"),
        .refuses_channel_tags = !render({user_, trial_turn("assistant", "<|channel|>final<|message|>")}) &&
                                render({user_, trial_turn("assistant", "Hello")}),
        .needs_object_arguments = takes_call && !takes_calls(trial_call("abc123XYZ", R"("text")")),
        .needs_content_parts = needs_content_parts(),
        .needs_tool_list = !render({user_}, "null"),
        .needs_full_tools = !render({user_}, R"([{"type": "function", "function": {"name": "f"}}])"),
        .needs_text_defaults = shows_tools && !render({user_}, kTrialToolsWithDefault),
    };
  }

 private:
  using Output = std::optional<std::string>;

  Output render(std::initializer_list<std::string_view> turns, std::string_view tools = "[]") const {
    return render_(fmt::format("[{}]", fmt::join(turns, ", ")), tools);
  }

  static bool shows(const Output& text, std::string_view part) {
    return text && text->find(part) != std::string::npos;
  }

  bool takes_calls(std::string_view calls) const {
    return render({user_, trial_turn_with(calls)}).has_value();
  }

  // Llama's template refuses a second call, and gpt-oss's drops it.
  bool takes_one_call_per_turn() const {
    const Output two =
        render({user_, trial_turn_with(trial_call() + ", " + trial_call("def456XYZ", R"({"@second@": 1})"))});
    const Output one = render({user_, trial_turn_with(trial_call("def456XYZ", R"({"@second@": 1})"))});
    return !two || (shows(one, "@second@") && !shows(two, "@second@"));
  }

  // gpt-oss's template refuses both, and Gemma 4's ends the model's turn with the content, after the result.
  bool takes_one_text_per_call() const {
    const std::string with_both = trial_turn_with(trial_call(), "@text@");
    if (!render({user_, with_both})) return true;
    const Output text = render({user_, with_both, kTrialResult});
    return text && text->find("@text@", text->find("@result@")) != std::string::npos;
  }

  bool needs_content_parts() const {
    return !shows(render({trial_turn("user", "@first@")}), "@first@") &&
           shows(render({R"({"role": "user", "content": [{"type": "text", "text": "@first@"}]})"}),
                 "@first@");
  }

  bool keeps_later_system_messages() const {
    const Output text =
        render({user_, trial_turn("assistant", "@earlier@"), trial_turn("system", "@later@"), user_});
    return text && text->find("@later@", text->find("@earlier@")) != std::string::npos;
  }

  bool needs_user_turn_for_tools() const {
    const Output text = render({call_, kTrialResult}, kTrialTools);
    return !shows(text, "@tool@") || !shows(text, "@call@");
  }

  bool user_turn_rewrites_history() const {
    const Output before = render({user_, call_, kTrialResult}, kTrialTools);
    const Output after = render({user_, call_, kTrialResult, user_}, kTrialTools);
    if (!shows(before, "@result@")) return false;
    return !after || !after->starts_with(before->substr(0, before->find("@result@")));
  }

  const TrialRender& render_;
  const std::string user_ = trial_turn("user", "Hello");
  const std::string call_ = trial_turn_with(trial_call());
};

}  // namespace

TemplateHabits observe_habits(const TrialRender& render) { return Trials(render).observe(); }

std::vector<TemplateHabits> stricter_habits(TemplateHabits observed) {
  observed.keeps_later_system_messages = false;
  observed.needs_alternating_roles = observed.needs_user_turn = observed.needs_user_turn_for_tools = true;
  observed.needs_object_arguments = true;
  TemplateHabits text_only = observed;
  text_only.shows_calls = false;
  return {observed, text_only};
}

}  // namespace stoker::jinja
