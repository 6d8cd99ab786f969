#include "text/reply/forcing.h"

#include <deque>
#include <set>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/reply/rules.h"
#include "text/reply/tool_schema.h"

namespace stoker {
namespace {

using reply::Opening;
using reply::ToolDefinition;

bool fits_in_tag(std::string_view name) {
  return !name.empty() && name.find_first_of("<>\n") == std::string_view::npos;
}

// Whether every rule of the schema's top level can be kept by choosing among its named properties.
bool is_plain_object(const nlohmann::ordered_json& schema) {
  for (const auto& [keyword, value] : schema.items()) {
    const bool is_plain =
        reply::is_annotation(keyword) || keyword == "type" ||
        (keyword == "properties" && value.is_object()) || (keyword == "required" && value.is_array()) ||
        (keyword == "additionalProperties" && (value == false || schema.contains("properties")));
    if (!is_plain) return false;
  }
  return true;
}

// Writes calls as the format's templates do, so that they come back as the same tokens.
class ReplyGrammar {
 public:
  using Part = GrammarBuilder::Part;

  ReplyGrammar(const reply::Rules& rules, const Tokenizer& tokenizer) : rules_(rules), g_(tokenizer) {}

  Grammar build(const ReplyDemands& demands) {
    std::vector<Part> answers;
    if (!rules_.tools.empty()) answers.push_back(calls(demands.tools));
    if (demands.tool_choice == ToolChoice::kAuto || demands.tool_choice == ToolChoice::kNone) {
      answers.push_back(g_.json(*demands.answer_schema));
    }
    return g_.build(g_.sequence({thinking(), g_.choice(answers)}));
  }

 private:
  Part thinking() {
    const ThinkingMarkers& markers = rules_.format.thinking;
    if (rules_.opening != Opening::kMayThink && rules_.opening != Opening::kInThinking)
      return g_.sequence({});
    const Part rest = g_.sequence({g_.text_until(markers.close), g_.whitespace()});
    return rules_.opening == Opening::kInThinking
               ? rest
               : g_.optional(g_.sequence({g_.literal(markers.open), rest}));
  }

  Part calls(const nlohmann::ordered_json* tools) {
    std::vector<Part> kinds;
    std::set<std::string> seen;
    for (const ToolDefinition& tool : reply::read_tool_definitions(tools)) {
      if (!rules_.tools.contains(tool.name) || !seen.insert(tool.name).second) continue;
      try {
        kinds.push_back(call(tool));
      } catch (const Error& error) {
        fail("the parameters of tool '{}': {}", tool.name, error.what());
      }
    }
    const Part any = g_.choice(kinds);
    switch (rules_.format.calls) {
      case CallFormat::kLlama3: return series(any, "; ");
      case CallFormat::kMistralList: return between("[TOOL_CALLS][", series(any, ", "), "]");
      case CallFormat::kMistralArgs: return series(g_.sequence({g_.literal("[TOOL_CALLS]"), any}), "");
      default: return series(between("<tool_call>\n", any, "\n</tool_call>"), "\n");
    }
  }

  Part call(const ToolDefinition& tool) {
    const CallFormat format = rules_.format.calls;
    if (format == CallFormat::kQwenXml) {
      // Bare text cannot keep every rule, such as a string's length. These models know Hermes's form too.
      if (const std::optional<Part> xml = xml_call(tool)) return *xml;
    }
    const bool is_bare_name = fits_in_tag(tool.name) && tool.name.size() <= reply::kMaxNameBytes &&
                              tool.name.find_first_of("[{; \t\r") == std::string::npos;
    if (format == CallFormat::kMistralArgs && is_bare_name) {
      return g_.sequence({g_.literal(tool.name), g_.literal(reply::kMistralArguments), arguments(tool)});
    }
    const std::string_view key = format == CallFormat::kLlama3 ? "parameters" : "arguments";
    return between(fmt::format(R"({{"name": {}, "{}": )", reply::quote_json(tool.name), key), arguments(tool),
                   "}");
  }

  Part arguments(const ToolDefinition& tool) {
    const nlohmann::ordered_json& schema = *tool.parameters;
    if (shapes_.shape_of(schema, schema).types == reply::kObject) return g_.json(schema);
    if (schema.contains("type")) fail("their type must be \"object\"");
    nlohmann::ordered_json& typed = typed_schemas_.emplace_back(schema);
    typed["type"] = "object";
    return g_.json(typed);
  }

  std::optional<Part> xml_call(const ToolDefinition& tool) {
    const nlohmann::ordered_json& schema = *tool.parameters;
    if (!fits_in_tag(tool.name) || !is_plain_object(schema)) return std::nullopt;
    std::set<std::string> required;
    for (const auto& name : schema.value("required", nlohmann::ordered_json::array())) {
      if (!name.is_string()) return std::nullopt;
      required.insert(name.get<std::string>());
    }

    std::vector<Part> parameters;
    if (schema.contains("properties")) {
      for (const auto& [name, property] : schema["properties"].items()) {
        const std::optional<Part> value = fits_in_tag(name) ? xml_value(property, schema) : std::nullopt;
        if (!value) return std::nullopt;
        const Part parameter = between(fmt::format("<parameter={}>\n", name), *value, "\n");
        parameters.push_back(required.erase(name) > 0 ? parameter : g_.optional(parameter));
      }
    }
    if (!required.empty()) return std::nullopt;
    return between(fmt::format("<function={}>\n", tool.name), g_.sequence(parameters), reply::kFunctionClose);
  }

  // The value and its closing tag.
  std::optional<Part> xml_value(const nlohmann::ordered_json& schema,
                                const nlohmann::ordered_json& document) {
    const reply::ValueShape shape = shapes_.shape_of(schema, document);
    std::vector<Part> spellings;
    if ((shape.types & reply::kString) == 0) {
      spellings.push_back(g_.json(schema, document));
      if (schema.value("type", nlohmann::ordered_json()) == "boolean" && shape.is_exact &&
          !schema.contains("enum") && !schema.contains("const")) {
        spellings.insert(spellings.end(), {g_.literal("True"), g_.literal("False")});
      }
    } else {
      if (!shape.is_exact || (shape.types & ~(reply::kString | reply::kNull)) != 0) return std::nullopt;
      if (shape.takes_any_text) return g_.text_until(reply::kParameterClose);
      for (const std::string& word : shape.words) {
        if (word.find(reply::kParameterClose) != std::string::npos) return std::nullopt;
        spellings.push_back(g_.literal(word));
      }
      if ((shape.types & reply::kNull) != 0) spellings.push_back(g_.literal("None"));
    }
    return g_.sequence({g_.choice(spellings), g_.literal("\n</parameter>")});
  }

  Part series(Part call, std::string_view separator) {
    if (!rules_.parallel_calls) return call;
    return g_.sequence({call, g_.repeat(g_.sequence({g_.literal(separator), call}))});
  }

  Part between(std::string_view before, Part part, std::string_view after) {
    return g_.sequence({g_.literal(before), part, g_.literal(after)});
  }

  const reply::Rules& rules_;
  std::deque<nlohmann::ordered_json> typed_schemas_;  // The builder may know schemas by their addresses.
  reply::ShapeReader shapes_;
  GrammarBuilder g_;
};

}  // namespace

std::optional<Grammar> reply_grammar(const ReplySyntax& syntax, const ReplyDemands& demands,
                                     const Tokenizer& tokenizer) {
  if (!syntax.rules().is_constrained) return std::nullopt;
  return ReplyGrammar(syntax.rules(), tokenizer).build(demands);
}

}  // namespace stoker
