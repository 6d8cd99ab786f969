#pragma once

#include <deque>
#include <optional>
#include <string_view>

#include <nlohmann/json.hpp>

#include "text/grammar/grammar.h"
#include "text/reply/tool_schema.h"

namespace stoker::reply {

// Whether the name can stand in <function=NAME> or <parameter=NAME>.
bool fits_in_tag(std::string_view name);

// Makes the parts of a grammar for tools' arguments. Throws Error, naming the tool, for a schema that cannot
// be enforced.
class ArgumentsGrammar {
 public:
  using Part = GrammarBuilder::Part;

  explicit ArgumentsGrammar(GrammarBuilder& builder) : g_(builder) {}

  Part as_json(const ToolDefinition& tool);
  Part as_gemma(const ToolDefinition& tool);

  // The whole body of a message to the tool: ATEM's elements, or JSON where those cannot keep every rule.
  Part as_atem_body(const ToolDefinition& tool);

  // All <parameter> elements, in which a free string runs up to the first `end_of_text`. Nothing if bare text
  // cannot keep every rule, such as a string's length.
  std::optional<Part> as_xml(const ToolDefinition& tool, std::string_view end_of_text);

 private:
  using Schema = nlohmann::ordered_json;

  // How a format writes one parameter.
  struct Element {
    std::string_view before_key;
    std::string_view after_key;
    std::string_view padding;  // On either side of the value.
    std::string_view close;
    std::string_view end_of_text;
    std::string_view null;
  };

  const Schema& object_schema(const ToolDefinition& tool);
  std::optional<Part> elements(const ToolDefinition& tool, const Element& element);
  std::optional<Part> parameters(const Schema& schema, const Element& element);
  std::optional<Part> bare_value(const ValueShape& shape, const Schema& schema, const Schema& document,
                                 const Element& element);

  GrammarBuilder& g_;
  std::deque<Schema> typed_schemas_;  // The builder may know schemas by their addresses.
  ShapeReader shapes_;
};

}  // namespace stoker::reply
