#include "text/reply/strict_calls.h"

#include <algorithm>
#include <set>
#include <vector>

#include <fmt/format.h>

#include "text/reply/arguments_grammar.h"

namespace stoker::reply {
namespace {

std::string check_selector(std::string_view tool) { return fmt::format("={}\n", tool); }

// Puts the keys of a value in its schema's order, since the grammar knows required keys in no other.
class KeySorter {
 public:
  using Json = nlohmann::ordered_json;
  using Schemas = std::vector<const Json*>;

  explicit KeySorter(const Json& document) : document_(document) {}

  Json sorted(const Json& value, Schemas schemas) const {
    if (!value.is_structured()) return value;
    add_branches(schemas);
    return value.is_array() ? sorted_items(value, schemas) : sorted_members(value, std::move(schemas));
  }

 private:
  static const Json& part_of(const Json& schema, const std::string& key) {
    static const Json kNothing;
    return schema.contains(key) ? schema[key] : kNothing;
  }

  void add_branches(Schemas& schemas) const {
    std::set<const Json*> seen(schemas.begin(), schemas.end());
    const auto add = [&](const Json& schema) {
      if (seen.insert(&schema).second) schemas.push_back(&schema);
    };
    for (size_t next = 0; next < schemas.size();) {
      const Json& schema = *schemas[next++];
      if (schema.contains("$ref")) add(target_of(schema["$ref"]));
      for (const char* keyword : {"allOf", "anyOf", "oneOf"})
        std::ranges::for_each(part_of(schema, keyword), add);
    }
  }

  const Json& target_of(const Json& reference) const {
    try {
      return document_.at(Json::json_pointer(reference.get<std::string>().erase(0, 1)));
    } catch (const Json::exception&) {
      static const Json kNothing;
      return kNothing;  // It is no pointer, and as a schema it says nothing.
    }
  }

  Json sorted_items(const Json& array, const Schemas& schemas) const {
    Json result = Json::array();
    for (const Json& item : array) {
      Schemas inner;
      for (const Json* schema : schemas) {
        const Json& prefix = part_of(*schema, "prefixItems");
        const bool is_in_prefix = prefix.is_array() && result.size() < prefix.size();
        const Json& applied = is_in_prefix ? prefix[result.size()] : part_of(*schema, "items");
        if (applied.is_object()) inner.push_back(&applied);
      }
      result.push_back(sorted(item, std::move(inner)));
    }
    return result;
  }

  Json sorted_members(const Json& object, Schemas schemas) const {
    // Of a union's branches, one that has all the keys decides.
    std::ranges::stable_partition(schemas, [&](const Json* schema) {
      const Json& properties = part_of(*schema, "properties");
      for (const auto& member : object.items()) {
        if (!properties.contains(member.key())) return false;
      }
      return true;
    });
    Json result = Json::object();
    for (const Json* schema : schemas) {
      for (const auto& property : part_of(*schema, "properties").items()) {
        if (object.contains(property.key())) result[property.key()] = nullptr;
      }
    }
    for (const auto& member : object.items()) {
      Schemas inner;
      for (const Json* schema : schemas) {
        const Json& own = part_of(part_of(*schema, "properties"), member.key());
        const Json& applied = own.is_null() ? part_of(*schema, "additionalProperties") : own;
        if (applied.is_object()) inner.push_back(&applied);
      }
      result[member.key()] = sorted(member.value(), std::move(inner));
    }
    return result;
  }

  const Json& document_;
};

std::string in_schema_order(std::string_view arguments, const nlohmann::ordered_json& schema) {
  const auto given = nlohmann::ordered_json::parse(arguments, nullptr, /*allow_exceptions=*/false);
  return given.is_object() ? KeySorter(schema).sorted(given, {&schema}).dump() : std::string(arguments);
}

}  // namespace

std::optional<Grammar> build_strict_grammar(const Rules& rules, const Tokenizer& tokenizer) {
  using Part = GrammarBuilder::Part;
  GrammarBuilder g(tokenizer);
  ArgumentsGrammar arguments(g);
  const CallFormat format = rules.format.calls;
  const Part key = g.choice({g.literal("\"arguments\":"), g.literal("\"parameters\":")});
  const Part before_arguments = g.sequence({g.literal(","), g.whitespace(), key, g.whitespace()});
  const bool id_follows = format == CallFormat::kMistralList;
  const Part after_arguments = id_follows ? g.sequence({}) : g.sequence({g.whitespace(), g.literal("}")});

  std::vector<Part> texts;
  for (const auto& [name, rule] : rules.tools) {
    if (!rule.is_strict) continue;
    const ToolDefinition tool{name, rule.parameters.get()};
    const auto add_rest = [&](CallHead head, const std::vector<Part>& rest) {
      texts.push_back(
          g.sequence({g.literal(strict_selector(tool.name, head)), g.sequence(rest), g.any_text()}));
    };
    const Part json = arguments.as_json(tool);
    texts.push_back(g.sequence({g.literal(check_selector(name)), json}));
    add_rest(CallHead::kNameMember, {before_arguments, json, after_arguments});
    add_rest(CallHead::kBareName, {json});
    if (format == CallFormat::kGemma) add_rest(CallHead::kGemmaName, {arguments.as_gemma(tool)});
    if (format == CallFormat::kAtem) add_rest(CallHead::kAtemHeader, {arguments.as_atem_body(tool)});
    if (format != CallFormat::kQwenXml) continue;
    // Inside a line, the closing tag may be part of the text. The parser knows, and ends the guidance.
    const std::optional<Part> xml = arguments.as_xml(tool, "\n</parameter>");
    add_rest(CallHead::kFunctionTag,
             {g.whitespace(), xml.value_or(json), g.whitespace(), g.literal(kFunctionClose)});
  }
  if (texts.empty()) return std::nullopt;
  return g.build(g.choice(texts));
}

std::string strict_selector(std::string_view tool, CallHead head) {
  return fmt::format("{}{}\n", static_cast<char>(head), tool);
}

bool breaks_strict_schema(const Rules& rules, std::string_view tool, std::string_view arguments) {
  const auto found = rules.tools.find(tool);
  if (found == rules.tools.end() || !found->second.is_strict) return false;
  const auto is_valid = [&](std::string_view json) {
    return rules.strict_grammar->matches(check_selector(tool).append(json));
  };
  return !is_valid(arguments) && !is_valid(in_schema_order(arguments, *found->second.parameters));
}

}  // namespace stoker::reply
