#include "text/reply/format.h"

#include <algorithm>
#include <array>
#include <string>

#include "base/error.h"

namespace stoker {
namespace {

constexpr ThinkingMarkers kThinkTags{"<think>", "</think>"};
constexpr ThinkingMarkers kMistralThinking{"[THINK]", "[/THINK]"};
constexpr ThinkingMarkers kGemmaThinking{"<|channel>thought", "<channel|>", false};
constexpr ThinkingMarkers kHarmonyThinking{"<|channel|>analysis<|message|>", "<|end|>", false};
constexpr ThinkingMarkers kAtemThinking{" to=self<|message|>", "<|eom|>", false};

// Signs of forms that look like one of ours at first sight, such as GLM's, Seed's and MiniMax's.
constexpr auto kLookalikes = std::to_array<std::string_view>(
    {"<arg_key>", "<seed:tool_call>", "functools[", ">>>all", "<invoke name=", "<tool_calls>"});

template <typename T>
struct NamedParser {
  std::string_view name;
  T format;
};

constexpr auto kCallParsers = std::to_array<NamedParser<CallFormat>>({
    {"gemma4", CallFormat::kGemma},
    {"hermes", CallFormat::kHermes},
    {"llama3_json", CallFormat::kLlama3},
    {"llama4_json", CallFormat::kLlama3},
    {"mistral", CallFormat::kMistralList},
    {"muse_glimmer", CallFormat::kAtem},
    {"openai", CallFormat::kHarmony},
    {"qwen3_coder", CallFormat::kQwenXml},
    {"qwen3_xml", CallFormat::kQwenXml},
});

constexpr auto kReasoningParsers = std::to_array<NamedParser<ThinkingMarkers>>({
    {"deepseek_r1", kThinkTags},
    {"gemma4", kGemmaThinking},
    {"mistral", kMistralThinking},
    {"muse_glimmer", kAtemThinking},
    {"none", {}},
    {"openai_gptoss", kHarmonyThinking},
    {"qwen3", kThinkTags},
});

template <typename T, size_t kCount>
T choose_parser(const std::array<NamedParser<T>, kCount>& parsers, std::string_view name, T recognised) {
  if (name.empty() || name == "auto") return recognised;
  std::string known = "auto";
  for (const NamedParser<T>& parser : parsers) {
    if (parser.name == name) return parser.format;
    known.append(", ").append(parser.name);
  }
  fail("'{}' is not one of {}.", name, known);
}

ReplyFormat format_shown_by(std::string_view chat_template) {
  const auto shows = [&](std::string_view text) {
    return chat_template.find(text) != std::string_view::npos;
  };
  if (shows("<|channel|>") && shows("<|message|>") && shows("<|call|>"))
    return {CallFormat::kHarmony, kHarmonyThinking};
  if (shows("<atem:invoke") && shows("<|eom|>")) return {CallFormat::kAtem, kAtemThinking};
  if (shows("<|tool_call>")) return {CallFormat::kGemma, kGemmaThinking};

  ReplyFormat format;
  if (shows("<function=") && shows("<parameter=")) {
    format.calls = CallFormat::kQwenXml;
  } else if (shows("[TOOL_CALLS]")) {
    format.calls = CallFormat::kMistralList;
  } else if (shows("<|start_header_id|>") && shows("tool_calls") && !shows("<tool_call>")) {
    format.calls = CallFormat::kLlama3;
  }
  const bool is_xml = format.calls == CallFormat::kQwenXml;
  format.are_calls_known = (format.calls != CallFormat::kHermes || shows("<tool_call>")) &&
                           std::ranges::none_of(kLookalikes, shows) && (is_xml || !shows("<function="));
  for (const ThinkingMarkers& markers : {kThinkTags, kMistralThinking}) {
    if (shows(markers.open) || shows(markers.close)) format.thinking = markers;
  }
  return format;
}

}  // namespace

ReplyFormat recognise_reply_format(std::string_view chat_template, ParserNames names) {
  ReplyFormat format = format_shown_by(chat_template);
  format.are_calls_known |= !names.tool_calls.empty() && names.tool_calls != "auto";
  format.calls = choose_parser(kCallParsers, names.tool_calls, format.calls);
  format.thinking = choose_parser(kReasoningParsers, names.reasoning, format.thinking);
  if (format.calls == CallFormat::kMistralList && chat_template.find("[ARGS]") != std::string_view::npos)
    format.calls = CallFormat::kMistralArgs;
  if (format.has_channels() && names.reasoning != "none")
    format.thinking = format.calls == CallFormat::kHarmony ? kHarmonyThinking : kAtemThinking;
  return format;
}

}  // namespace stoker
