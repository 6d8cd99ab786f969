#pragma once

#include <string_view>

namespace stoker {

enum class CallFormat {
  kHermes,       // <tool_call>{"name": "f", "arguments": {...}}</tool_call>
  kQwenXml,      // <tool_call><function=f><parameter=x>...</parameter></function></tool_call>
  kLlama3,       // {"name": "f", "parameters": {...}} as the whole answer
  kMistralList,  // [TOOL_CALLS][{"name": "f", "arguments": {...}, "id": "..."}]
  kMistralArgs,  // [TOOL_CALLS]f[ARGS]{...}
  kGemma,        // <|tool_call>call:f{x:<|"|>...<|"|>}<tool_call|>
  kHarmony,      // <|channel|>commentary to=functions.f<|message|>{...}
  kAtem,         // to=f<|message|><atem:function_calls><atem:invoke name="f">...
};

// The markers around a model's reasoning, which are constants. Both are empty if it does not reason.
struct ThinkingMarkers {
  std::string_view open;
  std::string_view close;
  bool may_be_mentioned = true;  // Models write some markers in their prose too.

  bool operator==(const ThinkingMarkers&) const = default;
};

// How a model writes its replies.
struct ReplyFormat {
  CallFormat calls = CallFormat::kHermes;
  ThinkingMarkers thinking;
  bool are_calls_known = true;  // If not, `calls` is only the form in which calls can be forced.

  // The reply is a series of messages, whose headers say what each is.
  bool has_channels() const { return calls == CallFormat::kHarmony || calls == CallFormat::kAtem; }
};

// The values of --tool-call-parser and --reasoning-parser, which are vLLM's. Empty means "auto".
struct ParserNames {
  std::string_view tool_calls;
  std::string_view reasoning;
};

// Goes by the names where they are given, else by the chat template's text, which may be empty. A template
// that shows no known form of call gets Hermes's. Throws Error, listing the known names, for any other name.
ReplyFormat recognise_reply_format(std::string_view chat_template, ParserNames names = {});

}  // namespace stoker
