#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "text/grammar/grammar.h"
#include "text/reply/format.h"

namespace stoker::reply {

constexpr size_t kMaxNameBytes = 256;  // Of a tool or a parameter, where it is written without quotes.

constexpr std::string_view kFunctionStart = "<function";
constexpr std::string_view kFunctionClose = "</function>";
constexpr std::string_view kParameterStart = "<parameter";
constexpr std::string_view kParameterClose = "</parameter>";
constexpr std::string_view kMistralId = "[CALL_ID]";
constexpr std::string_view kMistralArguments = "[ARGS]";
constexpr std::string_view kGemmaCall = "call:";
constexpr std::string_view kGemmaQuote = R"(<|"|>)";
constexpr std::string_view kAtemInvoke = "<atem:invoke";
constexpr std::string_view kAtemInvokeClose = "</atem:invoke>";
constexpr std::string_view kAtemParameter = "<atem:parameter";
constexpr std::string_view kAtemParameterClose = "</atem:parameter>";

// In the formats with channels.
constexpr std::string_view kNextMessage = "<|start|>assistant";

constexpr std::string_view header_of_answer(CallFormat format) {
  return format == CallFormat::kHarmony ? "<|channel|>final<|message|>" : " to=user<|message|>";
}

// The markers around one or more calls. Either may be empty.
struct CallFrame {
  std::string_view open;
  std::string_view close;
  bool opens_with_control_token = false;
};

constexpr CallFrame kTagFrame{"<tool_call>", "</tool_call>"};

constexpr CallFrame frame_of(CallFormat format) {
  switch (format) {
    case CallFormat::kLlama3: return {"<|python_tag|>", "", true};
    case CallFormat::kMistralList:
    case CallFormat::kMistralArgs: return {"[TOOL_CALLS]", "]", true};
    case CallFormat::kGemma: return {"<|tool_call>", "<tool_call|>", true};
    default: return kTagFrame;
  }
}

// Where the prompt leaves off.
enum class Opening { kMayThink, kInThinking, kAfterThinking, kAtAnswer, kMidAnswer };

// How far a call has come when its tool is first known.
enum class CallHead : char {
  kFunctionTag = 'f',  // <function=NAME>
  kNameMember = 'n',   // {"name": "NAME"
  kBareName = 'b',     // NAME[ARGS], or Harmony's header
  kGemmaName = 'g',    // call:NAME
  kAtemHeader = 'a',   // to=NAME<|message|>
};

// A call of a strict tool, just after its head has named the tool.
struct OpenedCall {
  std::string tool;
  CallHead head;
  std::string rest;  // The text that has come since.
};

struct ToolRules {
  std::shared_ptr<const nlohmann::ordered_json> parameters;
  bool is_strict = false;  // `strict_grammar` has it.
};

// What the parser and the grammar of one request agree on.
struct Rules {
  ReplyFormat format;
  Opening opening = Opening::kMidAnswer;
  std::string begun = {};                                    // Of a message that the reply continues.
  std::map<std::string, ToolRules, std::less<>> tools = {};  // Empty if no call may be made.
  bool parallel_calls = true;
  bool is_constrained = false;                 // The reply follows `reply_grammar`.
  std::optional<Grammar> strict_grammar = {};  // See strict_calls.h.
};

}  // namespace stoker::reply
