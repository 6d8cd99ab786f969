#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "text/reply/format.h"
#include "text/reply/json_text.h"

namespace stoker::reply {

constexpr size_t kMaxNameBytes = 256;  // Of a tool, where Mistral writes it bare.

constexpr std::string_view kFunctionOpen = "<function=";
constexpr std::string_view kFunctionClose = "</function>";
constexpr std::string_view kParameterOpen = "<parameter=";
constexpr std::string_view kParameterClose = "</parameter>";
constexpr std::string_view kMistralId = "[CALL_ID]";
constexpr std::string_view kMistralArguments = "[ARGS]";

// The markers around one or more calls. Either may be empty.
struct CallFrame {
  std::string_view open;
  std::string_view close;
  bool opens_with_control_token = false;
};

constexpr CallFrame frame_of(CallFormat format) {
  switch (format) {
    case CallFormat::kLlama3: return {"<|python_tag|>", "", true};
    case CallFormat::kMistralList:
    case CallFormat::kMistralArgs: return {"[TOOL_CALLS]", "]", true};
    default: return {"<tool_call>", "</tool_call>"};
  }
}

// Where the prompt leaves off.
enum class Opening { kMayThink, kInThinking, kAfterThinking, kAtAnswer, kMidAnswer };

struct ParameterTypes {
  std::map<std::string, JsonTypes, std::less<>> named;
  JsonTypes others = kString;
};

// What the parser and the grammar of one request agree on.
struct Rules {
  ReplyFormat format;
  Opening opening = Opening::kMidAnswer;
  std::map<std::string, ParameterTypes, std::less<>> tools;  // Empty if no call may be made.
  bool parallel_calls = true;
  bool is_constrained = false;  // The reply follows `reply_grammar`.
};

}  // namespace stoker::reply
