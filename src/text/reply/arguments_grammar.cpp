#include "text/reply/arguments_grammar.h"

#include <set>

#include "base/error.h"
#include "text/reply/rules.h"

namespace stoker::reply {
namespace {

// Whether every rule of the schema's top level can be kept by choosing among its named properties.
bool is_plain_object(const nlohmann::ordered_json& schema) {
  for (const auto& [keyword, value] : schema.items()) {
    const bool is_plain =
        is_annotation(keyword) || keyword == "type" || (keyword == "properties" && value.is_object()) ||
        (keyword == "required" && value.is_array()) ||
        (keyword == "additionalProperties" && (value == false || schema.contains("properties")));
    if (!is_plain) return false;
  }
  return true;
}

auto naming_tool(const ToolDefinition& tool, std::invocable auto build) {
  try {
    return build();
  } catch (const Error& error) {
    fail("the parameters of tool '{}': {}", tool.name, error.what());
  }
}

}  // namespace

bool fits_in_tag(std::string_view name) {
  return !name.empty() && name.size() <= kMaxNameBytes && name == trimmed(name, " \"'") &&
         name.find_first_of("<>\n") == std::string_view::npos;
}

const ArgumentsGrammar::Schema& ArgumentsGrammar::object_schema(const ToolDefinition& tool) {
  const Schema& schema = *tool.parameters;
  if (shapes_.shape_of(schema, schema).types == kObject) return schema;
  if (schema.contains("type")) fail("their type must be \"object\"");
  Schema& typed = typed_schemas_.emplace_back(schema);
  typed["type"] = "object";
  return typed;
}

ArgumentsGrammar::Part ArgumentsGrammar::as_json(const ToolDefinition& tool) {
  return naming_tool(tool, [&] { return g_.json(object_schema(tool)); });
}

ArgumentsGrammar::Part ArgumentsGrammar::as_gemma(const ToolDefinition& tool) {
  return naming_tool(tool, [&] { return g_.json_with_raw_strings(object_schema(tool), kGemmaQuote); });
}

ArgumentsGrammar::Part ArgumentsGrammar::as_atem_body(const ToolDefinition& tool) {
  constexpr Element kAtem{"<atem:parameter name=\"", "\">", "", kAtemParameterClose,
                          kAtemParameterClose,       "null"};
  const std::optional<Part> all = fits_in_tag(tool.name) ? elements(tool, kAtem) : std::nullopt;
  if (!all) return as_json(tool);
  return g_.sequence(
      {g_.literal(fmt::format("<atem:function_calls>\n{} name=\"{}\">\n", kAtemInvoke, tool.name)), *all,
       g_.literal(fmt::format("{}\n</atem:function_calls>", kAtemInvokeClose))});
}

std::optional<ArgumentsGrammar::Part> ArgumentsGrammar::as_xml(const ToolDefinition& tool,
                                                               std::string_view end_of_text) {
  return elements(tool, {"<parameter=", ">", "\n", kParameterClose, end_of_text, "None"});
}

std::optional<ArgumentsGrammar::Part> ArgumentsGrammar::elements(const ToolDefinition& tool,
                                                                 const Element& element) {
  if (!is_plain_object(*tool.parameters)) return std::nullopt;
  return naming_tool(tool, [&] { return parameters(*tool.parameters, element); });
}

std::optional<ArgumentsGrammar::Part> ArgumentsGrammar::parameters(const Schema& schema,
                                                                   const Element& element) {
  std::set<std::string> required;
  for (const auto& name : schema.value("required", Schema::array())) {
    if (!name.is_string()) return std::nullopt;
    required.insert(name.get<std::string>());
  }

  static const Schema kNoProperties = Schema::object();
  const Schema& properties = schema.contains("properties") ? schema["properties"] : kNoProperties;
  std::vector<ValueShape> shapes;  // All are read first, so that too much work is refused before it is done.
  for (const Schema& property : properties) shapes.push_back(shapes_.shape_of(property, schema));

  std::vector<GrammarBuilder::Member> members;
  for (const auto& [name, property] : properties.items()) {
    if (!fits_in_tag(name)) return std::nullopt;
    const std::optional<Part> value = bare_value(shapes[members.size()], property, schema, element);
    if (!value) return std::nullopt;
    members.push_back({fmt::format("{}{}{}", element.before_key, name, element.after_key),
                       g_.sequence({*value, g_.literal("\n")}), required.erase(name) > 0});
  }
  if (!required.empty()) return std::nullopt;
  return g_.any_order(std::move(members));
}

// The value with its padding, and its closing tag.
std::optional<ArgumentsGrammar::Part> ArgumentsGrammar::bare_value(const ValueShape& shape,
                                                                   const Schema& schema,
                                                                   const Schema& document,
                                                                   const Element& element) {
  std::vector<Part> spellings;
  if ((shape.types & kString) == 0) {
    spellings.push_back(g_.json(schema, document));
    if (schema.value("type", Schema()) == "boolean" && shape.is_exact && !schema.contains("enum") &&
        !schema.contains("const")) {
      spellings.insert(spellings.end(), {g_.literal("True"), g_.literal("False")});
    }
  } else {
    if (!shape.is_exact || (shape.types & ~(kString | kNull)) != 0) return std::nullopt;
    if (shape.takes_any_text) {
      // An empty value has one line break, which is then the one before the closing tag.
      const Part text = g_.text_until(element.end_of_text);
      return element.end_of_text.starts_with('\n') ? text : g_.sequence({g_.literal(element.padding), text});
    }
    for (const std::string& word : shape.words) {
      if (word.find(element.close) != std::string::npos) return std::nullopt;
      spellings.push_back(g_.literal(word));
    }
    if ((shape.types & kNull) != 0) spellings.push_back(g_.literal(element.null));
  }
  return g_.sequence({g_.literal(element.padding), g_.choice(spellings),
                      g_.literal(fmt::format("{}{}", element.padding, element.close))});
}

}  // namespace stoker::reply
