#include "text/reply/syntax.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/reply/rules.h"
#include "text/reply/tool_schema.h"

namespace stoker {
namespace {

using reply::Opening;

Opening opening_after(const MarkedText& prompt, const ThinkingMarkers& thinking) {
  const std::string_view text = prompt.text;
  const bool continues_message =
      !prompt.from_request.empty() && prompt.from_request.back().end == text.size();
  if (thinking.open.empty()) return continues_message ? Opening::kMidAnswer : Opening::kAtAnswer;

  if (continues_message) {
    const std::string_view begun = text.substr(prompt.from_request.back().begin);
    const size_t open = begun.rfind(thinking.open);
    const bool is_open =
        open != std::string_view::npos && begun.find(thinking.close, open) == std::string_view::npos;
    return is_open ? Opening::kInThinking : Opening::kMidAnswer;
  }
  const std::string_view trimmed = text.substr(0, text.find_last_not_of(" \n") + 1);
  if (trimmed.ends_with(thinking.open)) return Opening::kInThinking;
  return trimmed.ends_with(thinking.close) ? Opening::kAfterThinking : Opening::kMayThink;
}

reply::ParameterTypes parameter_types(const nlohmann::ordered_json& schema, reply::ShapeReader& shapes) {
  reply::ParameterTypes types;
  if (const auto properties = schema.find("properties"); properties != schema.end()) {
    for (const auto& [name, value] : properties->items())
      types.named[name] = shapes.shape_of(value, schema).types;
  }
  if (const auto others = schema.find("additionalProperties");
      others != schema.end() && others->is_object()) {
    types.others = shapes.shape_of(*others, schema).types;
  }
  return types;
}

}  // namespace

ReplySyntax::ReplySyntax() : rules_(std::make_shared<reply::Rules>()) {}

ReplySyntax::ReplySyntax(const ReplyFormat& format, const ReplyDemands& demands, const MarkedText& prompt) {
  const ToolChoice choice = demands.tool_choice;
  reply::Rules rules{
      .format = format,
      .opening = opening_after(prompt, format.thinking),
      .parallel_calls = demands.parallel_calls && choice != ToolChoice::kNamed,
      .is_constrained =
          choice == ToolChoice::kRequired || choice == ToolChoice::kNamed || demands.answer_schema,
  };
  reply::ShapeReader shapes;
  for (const auto& [name, parameters] : reply::read_tool_definitions(demands.tools)) {
    if (choice == ToolChoice::kNone || (choice == ToolChoice::kNamed && name != demands.tool_name)) continue;
    rules.tools.emplace(name, format.calls == CallFormat::kQwenXml ? parameter_types(*parameters, shapes)
                                                                   : reply::ParameterTypes());
  }
  if (rules.tools.empty()) {
    if (choice == ToolChoice::kNamed)
      fail("tool_choice names '{}', which is not in tools", demands.tool_name);
    if (choice == ToolChoice::kRequired) fail("tool_choice demands a call, but there are no tools");
  }
  rules_ = std::make_shared<reply::Rules>(std::move(rules));
}

bool ReplySyntax::is_marker(std::string_view control_token) const {
  const ReplyFormat& format = rules_->format;
  if (control_token == format.thinking.open || control_token == format.thinking.close) return true;
  if (rules_->tools.empty()) return false;
  const reply::CallFrame frame = reply::frame_of(format.calls);
  return control_token == frame.open || control_token == frame.close || control_token == reply::kMistralId ||
         control_token == reply::kMistralArguments;
}

}  // namespace stoker
