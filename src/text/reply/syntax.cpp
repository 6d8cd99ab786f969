#include "text/reply/syntax.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/reply/channel_reader.h"
#include "text/reply/rules.h"
#include "text/reply/strict_calls.h"
#include "text/reply/tool_schema.h"

namespace stoker {
namespace {

using reply::Opening;

// The start of the reply, if the request has written it.
std::optional<std::string_view> begun_message(const MarkedText& prompt) {
  if (prompt.from_request.empty() || prompt.from_request.back().end != prompt.text.size())
    return std::nullopt;
  return std::string_view(prompt.text).substr(prompt.from_request.back().begin);
}

Opening opening_after(const MarkedText& prompt, const ReplyFormat& format) {
  const ThinkingMarkers& thinking = format.thinking;
  const std::string_view text = prompt.text;
  const bool continues_message = begun_message(prompt).has_value();
  if (format.has_channels()) return continues_message ? Opening::kMidAnswer : Opening::kMayThink;
  if (thinking.open.empty()) return continues_message ? Opening::kMidAnswer : Opening::kAtAnswer;

  if (continues_message) {
    const std::string_view begun = *begun_message(prompt);
    const size_t open = begun.rfind(thinking.open);
    const bool is_open =
        open != std::string_view::npos && begun.find(thinking.close, open) == std::string_view::npos;
    return is_open ? Opening::kInThinking : Opening::kMidAnswer;
  }
  const std::string_view trimmed = text.substr(0, text.find_last_not_of(" \n") + 1);
  if (trimmed.ends_with(thinking.open)) return Opening::kInThinking;
  return trimmed.ends_with(thinking.close) ? Opening::kAfterThinking : Opening::kMayThink;
}

}  // namespace

ReplySyntax::ReplySyntax() : rules_(std::make_shared<reply::Rules>()) {}

ReplySyntax::ReplySyntax(const ReplyFormat& format, const ReplyDemands& demands, const MarkedText& prompt) {
  const ToolChoice choice = demands.tool_choice;
  reply::Rules rules{
      .format = format,
      .opening = opening_after(prompt, format),
      .begun = std::string(begun_message(prompt).value_or("")),
      .parallel_calls = demands.parallel_calls && choice != ToolChoice::kNamed,
      .is_constrained =
          choice == ToolChoice::kRequired || choice == ToolChoice::kNamed || demands.answer_schema,
  };
  for (const auto& [name, parameters] : reply::read_tool_definitions(demands.tools)) {
    if (choice == ToolChoice::kNone || (choice == ToolChoice::kNamed && name != demands.tool_name)) continue;
    rules.tools.emplace(name, reply::ToolRules{std::make_shared<nlohmann::ordered_json>(*parameters)});
  }
  if (rules.tools.empty()) {
    if (choice == ToolChoice::kNamed)
      fail("tool_choice names '{}', which is not in tools", demands.tool_name);
    if (choice == ToolChoice::kRequired) fail("tool_choice demands a call, but there are no tools");
  }
  rules_ = std::make_shared<reply::Rules>(std::move(rules));
}

void ReplySyntax::enforce_strict_tools(const ReplyDemands& demands, const Tokenizer& tokenizer) {
  if (rules_->is_constrained || demands.strict_tools.empty()) return;
  reply::Rules rules = *rules_;
  for (auto& [name, tool] : rules.tools) tool.is_strict = demands.strict_tools.contains(name);
  rules.strict_grammar = reply::build_strict_grammar(rules, tokenizer);
  rules_ = std::make_shared<reply::Rules>(std::move(rules));
}

bool ReplySyntax::is_marker(std::string_view control_token) const {
  const ReplyFormat& format = rules_->format;
  if (format.has_channels()) return reply::ChannelReader::reads(control_token);
  // Gemma's opening marker goes on with a word.
  if ((!control_token.empty() && format.thinking.open.starts_with(control_token)) ||
      control_token == format.thinking.close)
    return true;
  if (rules_->tools.empty()) return false;
  const reply::CallFrame frame = reply::frame_of(format.calls);
  return control_token == frame.open || control_token == frame.close || control_token == reply::kMistralId ||
         control_token == reply::kMistralArguments || control_token == reply::kGemmaQuote;
}

}  // namespace stoker
