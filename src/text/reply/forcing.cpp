#include "text/reply/forcing.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/reply/arguments_grammar.h"
#include "text/reply/rules.h"

namespace stoker {
namespace {

using reply::Opening;
using reply::ToolDefinition;

// Writes calls as the format's templates do, so that they come back as the same tokens.
class ReplyGrammar {
 public:
  using Part = GrammarBuilder::Part;

  ReplyGrammar(const reply::Rules& rules, const Tokenizer& tokenizer) : rules_(rules), g_(tokenizer) {}

  Grammar build(const ReplyDemands& demands) {
    std::vector<Part> answers;
    if (!rules_.tools.empty()) answers.push_back(calls());
    if (demands.tool_choice == ToolChoice::kAuto || demands.tool_choice == ToolChoice::kNone) {
      answers.push_back(g_.sequence({before_answer(), g_.json(*demands.answer_schema)}));
    }
    return g_.build(g_.sequence({thinking(), g_.choice(answers)}));
  }

 private:
  Part before_answer() {
    if (!rules_.format.has_channels()) return g_.sequence({});
    const Part plain = g_.literal(reply::header_of_answer(rules_.format.calls));
    if (rules_.format.calls != CallFormat::kHarmony) return plain;
    return g_.choice({plain, g_.literal("<|channel|>final <|constrain|>json<|message|>")});
  }

  Part thinking() {
    const ThinkingMarkers& markers = rules_.format.thinking;
    const bool may_think = rules_.opening == Opening::kMayThink || rules_.opening == Opening::kInThinking;
    if (!may_think || markers.close.empty()) return g_.sequence({});
    const Part after = rules_.format.has_channels() ? g_.literal(reply::kNextMessage) : g_.whitespace();
    const Part rest = g_.sequence({g_.text_until(markers.close), after});
    return rules_.opening == Opening::kInThinking
               ? rest
               : g_.optional(g_.sequence({g_.literal(markers.open), rest}));
  }

  Part calls() {
    std::vector<Part> kinds;
    kinds.reserve(rules_.tools.size());
    for (const auto& [name, tool] : rules_.tools) kinds.push_back(call({name, tool.parameters.get()}));
    const Part any = g_.choice(kinds);
    switch (rules_.format.calls) {
      case CallFormat::kLlama3: return series(any, "; ");
      case CallFormat::kMistralList: return between("[TOOL_CALLS][", series(any, ", "), "]");
      case CallFormat::kMistralArgs: return series(g_.sequence({g_.literal("[TOOL_CALLS]"), any}), "");
      case CallFormat::kGemma: return series(between("<|tool_call>", any, "<tool_call|>"), "");
      case CallFormat::kHarmony: return any;  // A call ends the reply.
      case CallFormat::kAtem: return series(any, fmt::format("<|eom|>{}", reply::kNextMessage));
      default: return series(between("<tool_call>\n", any, "\n</tool_call>"), "\n");
    }
  }

  Part call(const ToolDefinition& tool) {
    const CallFormat format = rules_.format.calls;
    if (format == CallFormat::kHarmony) {
      return g_.sequence({g_.literal(fmt::format("<|channel|>commentary to=functions.{}", tool.name)),
                          g_.optional(g_.sequence({g_.literal(" "), g_.optional(g_.literal("<|constrain|>")),
                                                   g_.literal("json")})),
                          g_.literal("<|message|>"), arguments_.as_json(tool)});
    }
    if (format == CallFormat::kAtem)
      return g_.sequence(
          {g_.literal(fmt::format(" to={}<|message|>", tool.name)), arguments_.as_atem_body(tool)});
    if (format == CallFormat::kGemma && reply::fits_in_tag(tool.name) &&
        tool.name.find('{') == std::string::npos)
      return g_.sequence(
          {g_.literal(fmt::format("{}{}", reply::kGemmaCall, tool.name)), arguments_.as_gemma(tool)});
    if (format == CallFormat::kQwenXml && reply::fits_in_tag(tool.name)) {
      // Bare text cannot keep every rule, such as a string's length. These models know Hermes's form too.
      if (const std::optional<Part> xml = arguments_.as_xml(tool, reply::kParameterClose)) {
        return between(fmt::format("<function={}>\n", tool.name), *xml, reply::kFunctionClose);
      }
    }
    const bool is_bare_name =
        reply::fits_in_tag(tool.name) && tool.name.find_first_of("[{; \t\r") == std::string::npos;
    if (format == CallFormat::kMistralArgs && is_bare_name) {
      return g_.sequence(
          {g_.literal(tool.name), g_.literal(reply::kMistralArguments), arguments_.as_json(tool)});
    }
    const std::string_view key = format == CallFormat::kLlama3 ? "parameters" : "arguments";
    return between(fmt::format(R"({{"name": {}, "{}": )", reply::quote_json(tool.name), key),
                   arguments_.as_json(tool), "}");
  }

  Part series(Part call, std::string_view separator) {
    if (!rules_.parallel_calls) return call;
    return g_.sequence({call, g_.repeat(g_.sequence({g_.literal(separator), call}))});
  }

  Part between(std::string_view before, Part part, std::string_view after) {
    return g_.sequence({g_.literal(before), part, g_.literal(after)});
  }

  const reply::Rules& rules_;
  GrammarBuilder g_;
  reply::ArgumentsGrammar arguments_{g_};
};

}  // namespace

std::optional<Grammar> reply_grammar(const ReplySyntax& syntax, const ReplyDemands& demands,
                                     const Tokenizer& tokenizer) {
  if (!syntax.rules().is_constrained) return std::nullopt;
  return ReplyGrammar(syntax.rules(), tokenizer).build(demands);
}

}  // namespace stoker
