#include "text/grammar/schema_reader.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace stoker::grammar {
namespace {

constexpr int kMaxCombinationDepth = 100;
constexpr int kDiscriminatorLevels = 2;  // How deep in an object the key may lie that tells branches apart.

struct Shape {
  std::string_view description;
  bool (*fits)(const Json&);
};

bool is_schema(const Json& value) { return value.is_object() || value.is_boolean(); }
bool is_list_of(const Json& value, bool (*fits)(const Json&)) {
  return value.is_array() && std::all_of(value.begin(), value.end(), fits);
}

TypeSet named_type(const Json& name) {
  static const std::map<std::string_view, TypeSet> kTypes = {
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kNumber},
      {"string", kString}, {"array", kArray},     {"object", kObject}};
  const auto found = name.is_string() ? kTypes.find(name.get<std::string_view>()) : kTypes.end();
  return found == kTypes.end() ? 0 : found->second;
}

bool is_type_name(const Json& value) { return named_type(value) != 0; }
bool is_text(const Json& value) { return value.is_string(); }

constexpr Shape kAnything{"", [](const Json&) { return true; }};
constexpr Shape kText{"a string", is_text};
constexpr Shape kFlag{"true or false", [](const Json& value) { return value.is_boolean(); }};
constexpr Shape kList{"an array", [](const Json& value) { return value.is_array(); }};
constexpr Shape kNames{"an array of strings", [](const Json& value) { return is_list_of(value, is_text); }};
constexpr Shape kBound{"a number", [](const Json& value) { return value.is_number(); }};
constexpr Shape kBoundOrFlag{"a number",
                             [](const Json& value) { return value.is_number() || value.is_boolean(); }};
constexpr Shape kPositive{"a number above 0",
                          [](const Json& value) { return value.is_number() && value > 0; }};
constexpr Shape kCount{"a whole number, 0 or more", [](const Json& value) {
                         return type_of(value) == kInteger && value.get<double>() >= 0;
                       }};
constexpr Shape kSchema{"a schema", is_schema};
constexpr Shape kSchemaList{"an array of schemas",
                            [](const Json& value) { return is_list_of(value, is_schema); }};
constexpr Shape kSchemaOrList{
    "a schema", [](const Json& value) { return is_schema(value) || is_list_of(value, is_schema); }};
constexpr Shape kSchemaMap{"an object of schemas", [](const Json& value) {
                             return value.is_object() && std::all_of(value.begin(), value.end(), is_schema);
                           }};
constexpr Shape kTypeNames{
    "one or a list of null, boolean, integer, number, string, array and object",
    [](const Json& value) { return is_type_name(value) || is_list_of(value, is_type_name); }};

enum class Role { kAssertion, kCombination, kRefused };

struct Keyword {
  Shape shape;
  TypeSet about = 0;
  Role role = Role::kAssertion;
};

// Any other keyword is an annotation, as JSON Schema has it.
const Keyword* known_keyword(std::string_view name) {
  constexpr Keyword kRefused{kAnything, 0, Role::kRefused};
  static const std::map<std::string_view, Keyword> kKeywords = {
      {"type", {kTypeNames}},
      {"enum", {kList}},
      {"const", {kAnything}},
      {"$ref", {kText, 0, Role::kCombination}},
      {"allOf", {kSchemaList, 0, Role::kCombination}},
      {"anyOf", {kSchemaList, 0, Role::kCombination}},
      {"oneOf", {kSchemaList, 0, Role::kCombination}},
      {"not", {kSchema, 0, Role::kCombination}},
      {"minimum", {kBound, kNumber}},
      {"maximum", {kBound, kNumber}},
      {"exclusiveMinimum", {kBoundOrFlag, kNumber}},
      {"exclusiveMaximum", {kBoundOrFlag, kNumber}},
      {"multipleOf", {kPositive, kNumber}},
      {"minLength", {kCount, kString}},
      {"maxLength", {kCount, kString}},
      {"pattern", {kText, kString}},
      {"format", {kText, kString}},
      {"items", {kSchemaOrList, kArray}},
      {"prefixItems", {kSchemaList, kArray}},
      {"additionalItems", {kSchema, kArray}},
      {"minItems", {kCount, kArray}},
      {"maxItems", {kCount, kArray}},
      {"uniqueItems", {kFlag, kArray}},
      {"properties", {kSchemaMap, kObject}},
      {"patternProperties", {kSchemaMap, kObject}},
      {"additionalProperties", {kSchema, kObject}},
      {"propertyNames", {kSchema, kObject}},
      {"required", {kNames, kObject}},
      {"minProperties", {kCount, kObject}},
      {"maxProperties", {kCount, kObject}},
      {"if", kRefused},
      {"contains", kRefused},
      {"dependencies", kRefused},
      {"dependentRequired", kRefused},
      {"dependentSchemas", kRefused},
      {"unevaluatedItems", kRefused},
      {"unevaluatedProperties", kRefused},
      {"$dynamicRef", kRefused},
      {"$recursiveRef", kRefused},
  };
  const auto found = kKeywords.find(name);
  return found == kKeywords.end() ? nullptr : &found->second;
}

std::string percent_decoded(std::string_view text) {
  std::string out;
  for (size_t at = 0; at < text.size(); ++at) {
    auto byte = static_cast<uint8_t>(text[at]);
    if (byte == '%' && at + 2 < text.size() &&
        std::from_chars(&text[at + 1], &text[at + 2] + 1, byte, 16).ec == std::errc())
      at += 2;
    out += static_cast<char>(byte);
  }
  return out;
}

bool find_path(const Json& from, const Json& wanted, std::string& path) {
  if (&from == &wanted) return true;
  if (!from.is_structured()) return false;
  for (const auto& item : from.items()) {
    if (!find_path(item.value(), wanted, path)) continue;
    path.insert(0, "/" + item.key());
    return true;
  }
  return false;
}

// The same for equal values, whatever the order of their keys and the spelling of their numbers.
std::string canonical(const Json& value) {
  if (value.is_number_float() && type_of(value) == kInteger)
    return fmt::format("{:.0f}", value.get<double>() + 0.0);
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> members;
  for (const auto& item : value.items()) members.push_back(Json(item.key()).dump() + canonical(item.value()));
  std::ranges::sort(members);
  return fmt::format("{}({})", value.type_name(), fmt::join(members, ","));
}

void keep_common_values(std::vector<const Json*>& values, const std::vector<const Json*>& others) {
  std::set<std::string> keys;
  for (const Json* other : others) keys.insert(canonical(*other));
  std::erase_if(values, [&](const Json* value) { return !keys.contains(canonical(*value)); });
}

// Schemas that the named property is sure to keep, which may not be all of them.
Schemas known_property_schemas(const Schemas& schemas, std::string_view name) {
  Schemas found;
  for (const Json* schema : schemas) {
    const Json* properties = find_keyword(*schema, "properties");
    const Json* own = properties != nullptr ? find_keyword(*properties, name) : nullptr;
    if (own == nullptr && !schema->contains("patternProperties"))
      own = find_keyword(*schema, "additionalProperties");
    if (own != nullptr) found.push_back(own);
  }
  return found;
}

}  // namespace

const Json* find_keyword(const Json& schema, std::string_view keyword) {
  const auto found = schema.find(keyword);
  return found == schema.end() ? nullptr : &*found;
}

Schemas keyword_values(const Schemas& schemas, std::string_view keyword) {
  Schemas values;
  for (const Json* schema : schemas) {
    if (const Json* value = find_keyword(*schema, keyword)) values.push_back(value);
  }
  return values;
}

TypeSet type_of(const Json& value) {
  if (!value.is_number()) return named_type(value.type_name());
  return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
}

TypeSet allowed_types(const Schemas& schemas) {
  TypeSet allowed = kAnyType;
  for (const Json* names : keyword_values(schemas, "type")) {
    TypeSet named = 0;
    for (const Json& name : *names) named |= named_type(name);  // One string iterates as a list of one.
    allowed &= named;
  }
  return allowed;
}

TypeSet constrained_types(const Schemas& schemas) {
  TypeSet types = 0;
  for (const Json* schema : schemas) {
    for (const auto& item : schema->items()) {
      if (const Keyword* keyword = known_keyword(item.key())) types |= keyword->about;
    }
  }
  return types;
}

std::optional<std::vector<const Json*>> listed_values(const Schemas& schemas) {
  std::optional<std::vector<const Json*>> values;
  const auto narrow_to = [&](std::vector<const Json*> list) {
    if (values) keep_common_values(list, *values);
    values = std::move(list);
  };
  for (const Json* value : keyword_values(schemas, "const")) narrow_to({value});
  for (const Json* options : keyword_values(schemas, "enum")) {
    std::vector<const Json*> list;
    for (const Json& option : *options) list.push_back(&option);
    narrow_to(std::move(list));
  }
  const TypeSet types = allowed_types(schemas);
  if (values) std::erase_if(*values, [&](const Json* value) { return (type_of(*value) & types) == 0; });
  return values;
}

std::vector<Schemas> SchemaReader::alternatives(const Schemas& schemas) {
  Alternatives result(1);
  for (const Json* schema : schemas) result = expand(*schema, std::move(result), 0);
  return result;
}

SchemaReader::Alternatives SchemaReader::expand(const Json& schema, Alternatives so_far, int depth) {
  if (schema.is_boolean()) return schema == true ? so_far : Alternatives();
  if (depth > kMaxCombinationDepth) {
    fail("the schema at {} is part of itself, or lies more than {} references deep", place_of(schema),
         kMaxCombinationDepth);
  }
  const bool asserts = inspect(schema);
  budget_.spend(1 + schema.size());
  for (Schemas& flat : so_far) {
    budget_.spend(1 + flat.size());
    if (asserts && std::ranges::count(flat, &schema) == 0) flat.push_back(&schema);
  }
  if (const Json* negated = find_keyword(schema, "not")) {
    if (*negated == true || *negated == Json::object()) return {};
    if (*negated != false) refuse(schema, "not");
  }
  if (const Json* reference = find_keyword(schema, "$ref")) {
    if (const Json* target = resolve(schema, *reference))
      so_far = expand(*target, std::move(so_far), depth + 1);
  }
  if (const Json* parts = find_keyword(schema, "allOf")) {
    for (const Json& part : *parts) so_far = expand(part, std::move(so_far), depth + 1);
  }
  if (const Json* branches = find_keyword(schema, "anyOf"))
    so_far = expand_branches(*branches, so_far, depth);
  if (const Json* branches = find_keyword(schema, "oneOf")) {
    if (checked_for_overlap_.insert(&schema).second) check_exclusive(schema, depth);
    so_far = expand_branches(*branches, so_far, depth);
  }
  return so_far;
}

SchemaReader::Alternatives SchemaReader::expand_branches(const Json& branches, const Alternatives& so_far,
                                                         int depth) {
  Alternatives result;
  for (const Json& branch : branches) {
    budget_.spend(so_far.size());
    std::ranges::move(expand(branch, so_far, depth + 1), std::back_inserter(result));
  }
  return result;
}

bool SchemaReader::inspect(const Json& schema) {
  if (const auto known = inspected_.find(&schema); known != inspected_.end()) return known->second;
  if (!schema.is_object()) fail("the schema at {} must be an object, true or false", place_of(schema));
  bool asserts = false;
  for (const auto& item : schema.items()) {
    const Keyword* keyword = known_keyword(item.key());
    if (keyword == nullptr) continue;
    if (!keyword->shape.fits(item.value())) {
      fail("\"{}\" at {} must be {}", item.key(), place_of(schema), keyword->shape.description);
    }
    if (keyword->role == Role::kRefused) refuse(schema, item.key());
    asserts |= keyword->role == Role::kAssertion;
  }
  return inspected_[&schema] = asserts;
}

const Json* SchemaReader::resolve(const Json& schema, const std::string& reference) {
  if (reference != "#" && !reference.starts_with("#/")) {
    refuse(schema, "$ref", "only references of the form #/path are followed");
    return nullptr;
  }
  const Json*& target = references_[reference];
  try {
    if (target == nullptr) target = &document_.at(Json::json_pointer(percent_decoded(reference.substr(1))));
  } catch (const Json::exception&) {
    fail("\"$ref\" at {} points to {:.200}, which does not exist", place_of(schema), reference);
  }
  return target;
}

// `oneOf` is `anyOf` where no value can keep two branches.
void SchemaReader::check_exclusive(const Json& schema, int depth) {
  std::vector<Alternatives> branches;
  for (const Json& branch : schema["oneOf"]) {
    Alternatives latest = expand(branch, {Schemas{&schema}}, depth + 1);
    for (const Alternatives& earlier : branches) {
      if (are_disjoint(earlier, latest, kDiscriminatorLevels, depth + 1)) continue;
      return refuse(schema, "oneOf", "a value may fit two of its branches; use anyOf");
    }
    branches.push_back(std::move(latest));
  }
}

bool SchemaReader::are_disjoint(const Alternatives& some, const Alternatives& others, int levels, int depth) {
  budget_.check_time();
  return std::ranges::all_of(some, [&](const Schemas& one) {
    return std::ranges::all_of(others,
                               [&](const Schemas& other) { return are_disjoint(one, other, levels, depth); });
  });
}

bool SchemaReader::are_disjoint(const Schemas& one, const Schemas& other, int levels, int depth) {
  Schemas both = one;
  both.insert(both.end(), other.begin(), other.end());
  budget_.spend(both.size());
  for (const Json* options : keyword_values(both, "enum")) budget_.spend(options->size());
  const TypeSet types = allowed_types(both);
  if (const auto values = listed_values(both); types == 0 || (values && values->empty())) return true;
  if (types != kObject || levels == 0) return false;

  for (const Json* names : keyword_values(both, "required")) {
    for (const Json& name : *names) {
      const auto values_under = [&](const Schemas& schemas) {
        Alternatives result(1);
        for (const Json* schema : known_property_schemas(schemas, name.get<std::string_view>())) {
          result = expand(*schema, std::move(result), depth);
        }
        return result;
      };
      if (are_disjoint(values_under(one), values_under(other), levels - 1, depth)) return true;
    }
  }
  return false;
}

void SchemaReader::refuse(const Json& schema, std::string_view keyword, std::string_view reason) {
  refusals_.try_emplace(std::string(keyword), &schema, reason);
}

void SchemaReader::throw_refusals() const {
  std::vector<std::string> items;
  for (const auto& [keyword, refusal] : refusals_) {
    const auto& [schema, reason] = refusal;
    items.push_back(
        fmt::format("\"{}\" at {}{}", keyword, place_of(*schema), reason.empty() ? "" : " (" + reason + ")"));
  }
  if (!items.empty()) fail("the schema has keywords that cannot be enforced: {}", fmt::join(items, ", "));
}

std::string SchemaReader::place_of(const Json& schema) const {
  std::string path;
  find_path(document_, schema, path);
  return "#" + path;
}

}  // namespace stoker::grammar
