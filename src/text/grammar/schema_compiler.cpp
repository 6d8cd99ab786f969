#include "text/grammar/schema_compiler.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <deque>

#include <nlohmann/json.hpp>

#include "text/grammar/numbers.h"
#include "text/grammar/pattern.h"

namespace stoker::grammar {
namespace {

constexpr size_t kMaxProperties = 5000;  // Of one object.

struct CountRange {
  uint32_t min = 0;
  uint32_t max = kUnbounded;
};

CountRange count_range(const Schemas& schemas, std::string_view min_keyword, std::string_view max_keyword) {
  const auto count = [](const Json* value) {
    return static_cast<uint32_t>(std::min<double>(value->get<double>(), kUnbounded));
  };
  CountRange range;
  for (const Json* value : keyword_values(schemas, min_keyword))
    range.min = std::max(range.min, count(value));
  for (const Json* value : keyword_values(schemas, max_keyword))
    range.max = std::min(range.max, count(value));
  return range;
}

std::string decimal_text(const Json& number) {
  if (number.is_number_integer()) return number.dump();
  std::array<char, 400> digits{};                   // The smallest double has 324 places.
  const double value = number.get<double>() + 0.0;  // Not -0.
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value, std::chars_format::fixed).ptr};
}

NumberRules number_rules(const Schemas& schemas) {
  NumberRules rules;
  for (const Json* schema : schemas) {
    for (const bool is_upper : {false, true}) {
      const Json* bound = find_keyword(*schema, is_upper ? "maximum" : "minimum");
      const Json* exclusive = find_keyword(*schema, is_upper ? "exclusiveMaximum" : "exclusiveMinimum");
      const bool draft4_exclusive = exclusive != nullptr && *exclusive == true;
      if (bound != nullptr) rules.bounds.push_back({decimal_text(*bound), is_upper, !draft4_exclusive});
      if (exclusive != nullptr && exclusive->is_number())
        rules.bounds.push_back({decimal_text(*exclusive), is_upper, false});
    }
  }
  for (const Json* divisor : keyword_values(schemas, "multipleOf"))
    rules.divisors.push_back(decimal_text(*divisor));
  return rules;
}

// With the spaces that models are used to.
std::string spelled_out(const Json& value) {
  if (!value.is_structured()) return value.dump();
  std::string inside;
  for (const auto& item : value.items()) {
    if (!inside.empty()) inside += ", ";
    if (value.is_object()) inside += Json(item.key()).dump() + ": ";
    inside += spelled_out(item.value());
  }
  return value.is_object() ? "{" + inside + "}" : "[" + inside + "]";
}

// What one schema says of an array's items. Before draft 2020-12, a tuple was a list under `items`.
struct ItemSchemas {
  explicit ItemSchemas(const Json& schema)
      : tuple(find_keyword(schema, "prefixItems")), further(find_keyword(schema, "items")) {
    if (further != nullptr && further->is_array())
      tuple = std::exchange(further, find_keyword(schema, "additionalItems"));
  }

  size_t tuple_size() const { return tuple != nullptr ? tuple->size() : 0; }
  const Json* at(size_t index) const { return index < tuple_size() ? &(*tuple)[index] : further; }

  const Json* tuple;
  const Json* further;
};

// What one schema says of an object's values.
struct PropertySchemas {
  std::map<std::string_view, const Json*> named;
  std::vector<std::pair<Language, const Json*>> by_pattern;
  const Json* additional = nullptr;
};

template <typename Matches>
Schemas value_schemas(const std::vector<PropertySchemas>& sources, std::optional<std::string_view> name,
                      Matches matches) {
  Schemas result;
  for (const PropertySchemas& source : sources) {
    const size_t before = result.size();
    if (name && source.named.contains(*name)) result.push_back(source.named.at(*name));
    for (const auto& [pattern, schema] : source.by_pattern) {
      if (matches(pattern)) result.push_back(schema);
    }
    if (result.size() == before && source.additional != nullptr) result.push_back(source.additional);
  }
  return result;
}

// Each name once, in the schemas' order, and whether it is required.
std::vector<std::pair<std::string_view, bool>> property_names(const Schemas& schemas) {
  std::vector<std::pair<std::string_view, bool>> names;
  std::map<std::string_view, size_t> places;
  const auto note = [&](std::string_view name, bool required) {
    const auto [place, is_new] = places.try_emplace(name, names.size());
    if (is_new) names.emplace_back(name, false);
    names[place->second].second |= required;
  };
  for (const Json* properties : keyword_values(schemas, "properties")) {
    for (auto property = properties->begin(); property != properties->end(); ++property)
      note(property.key(), false);
  }
  for (const Json* required : keyword_values(schemas, "required")) {
    for (const Json& name : *required) note(name.get<std::string_view>(), true);
  }
  if (names.size() > kMaxProperties)
    fail("an object has {} properties; the limit is {}", names.size(), kMaxProperties);
  return names;
}

class SchemaCompiler {
 public:
  SchemaCompiler(JsonSyntax& syntax, const Json& document, SchemaBudget& budget)
      : syntax_(syntax), budget_(budget), reader_(document, budget) {}

  Part compile(const Json& schema) {
    const Part root = value({&schema});
    for (; !pending_.empty(); pending_.pop_front()) {
      const auto& [flat, part] = pending_.front();
      budget_.check_time();
      program_.define(part, flat_value(flat));
    }
    reader_.throw_refusals();
    return root;
  }

 private:
  // Only declares the parts, which is what lets schemas be recursive and of any depth.
  Part value(const Schemas& schemas) {
    budget_.check_time();
    std::vector<Part> options;
    for (const Schemas& flat : reader_.alternatives(schemas)) {
      const auto [entry, is_new] = parts_.try_emplace(flat);
      if (is_new) pending_.emplace_back(flat, entry->second = program_.declare());
      options.push_back(entry->second);
    }
    return program_.choice(std::move(options));
  }

  Part flat_value(const Schemas& schemas) {
    if (schemas.empty()) return syntax_.any_value();
    if (const auto values = listed_values(schemas)) {
      return enforcing(schemas, {"pattern", "multipleOf", "enum", "const"},
                       [&] { return one_of(*values, schemas); });
    }
    TypeSet types = allowed_types(schemas);
    if (types == kAnyType && constrained_types(schemas) != 0) types = constrained_types(schemas);

    std::vector<Part> options;
    if ((types & kNull) != 0) options.push_back(program_.text("null"));
    if ((types & kBoolean) != 0) options.push_back(program_.one_of({"true", "false"}));
    if ((types & kNumber) != 0) options.push_back(number(schemas, (types & kFraction) == 0));
    if ((types & kString) != 0) options.push_back(string(schemas));
    if ((types & kArray) != 0) options.push_back(array(schemas));
    if ((types & kObject) != 0) {
      options.push_back(enforcing(schemas, {"patternProperties", "propertyNames", "additionalProperties"},
                                  [&] { return object(schemas); }));
    }
    return program_.choice(std::move(options));
  }

  // If `make` cannot do it, refuses the first of the `suspects` that is there.
  template <typename Make>
  Part enforcing(const Schemas& schemas, std::initializer_list<std::string_view> suspects, Make make) {
    try {
      return make();
    } catch (const Unenforceable& error) {
      for (const std::string_view keyword : suspects) {
        if (refuse(schemas, keyword, error.what())) return program_.nothing();
      }
      reader_.throw_refusals();
      fail("the schema's patterns, formats and bounds are too many to enforce together");
    }
  }

  bool refuse(const Schemas& schemas, std::string_view keyword, std::string_view reason = {}) {
    const auto holder =
        std::ranges::find_if(schemas, [&](const Json* schema) { return schema->contains(keyword); });
    if (holder != schemas.end()) reader_.refuse(**holder, keyword, reason);
    return holder != schemas.end();
  }

  Part one_of(const std::vector<const Json*>& values, const Schemas& schemas) {
    const TypeSet constrained = constrained_types(schemas);
    const Language strings = (constrained & kString) != 0 ? bounded_strings(schemas) : Languages::kEverything;
    const Language numbers = (constrained & kNumber) != 0 ? numbers_within(languages_, number_rules(schemas))
                                                          : Languages::kEverything;
    std::vector<std::string> texts;
    for (const Json* value : values) {
      if (value->is_structured() && (type_of(*value) & constrained) != 0) {
        throw Unenforceable("it lists arrays or objects beside other keywords about them");
      }
      if (value->is_string() && !languages_.contains(strings, value->get<std::string_view>())) continue;
      if (value->is_number() && !languages_.contains(numbers, decimal_text(*value))) continue;
      texts.push_back(spelled_out(*value));
    }
    return program_.one_of(std::move(texts));
  }

  Part number(const Schemas& schemas, bool integer) {
    NumberRules rules = number_rules(schemas);
    rules.integer = integer;
    return enforcing(schemas, {"multipleOf", "maximum", "minimum", "exclusiveMaximum", "exclusiveMinimum"},
                     [&] { return syntax_.number(number_language(languages_, rules)); });
  }

  Part string(const Schemas& schemas) {
    const CountRange length = count_range(schemas, "minLength", "maxLength");
    return enforcing(schemas, {"pattern", "format"},
                     [&] { return syntax_.string(string_content(schemas), length.min, length.max); });
  }

  Language matching(std::string_view pattern) {
    budget_.check_time();
    return pattern_language(languages_, pattern);
  }

  // Zod names many formats of its own, and spells out each one as a pattern.
  Language string_content(const Schemas& schemas) {
    std::vector<Language> demands;
    for (const Json* schema : schemas) {
      if (const Json* pattern = find_keyword(*schema, "pattern")) {
        demands.push_back(matching(pattern->get<std::string_view>()));
      } else if (const Json* format = find_keyword(*schema, "format")) {
        const auto name = format->get<std::string_view>();
        const std::optional<Language> language = format_language(languages_, name);
        if (!language) reader_.refuse(*schema, "format", fmt::format("{:.100} is not a known format", name));
        demands.push_back(language.value_or(Languages::kEverything));
      }
    }
    return languages_.all_of(demands);
  }

  Language bounded_strings(const Schemas& schemas) {
    const CountRange length = count_range(schemas, "minLength", "maxLength");
    return languages_.all_of({string_content(schemas), languages_.with_length(length.min, length.max)});
  }

  Part array(const Schemas& schemas) {
    std::vector<ItemSchemas> sources;
    size_t tuple_size = 0;
    for (const Json* schema : schemas)
      tuple_size = std::max(tuple_size, sources.emplace_back(*schema).tuple_size());
    const auto item = [&](size_t index) {
      Schemas item_schemas;
      for (const ItemSchemas& source : sources) {
        if (source.at(index) != nullptr) item_schemas.push_back(source.at(index));
      }
      return value(item_schemas);
    };

    CountRange count = count_range(schemas, "minItems", "maxItems");
    if (tuple_size > 0) {
      const uint32_t whole = std::min<size_t>(tuple_size, count.max);
      if (keyword_values(schemas, "minItems").empty()) count.min = whole;
      if (std::ranges::none_of(sources, &ItemSchemas::further))
        count.max = std::min(count.max, std::max(whole, count.min));
    }
    for (const Json* schema : schemas) {
      if (count.max > 1 && schema->value("uniqueItems", false)) reader_.refuse(*schema, "uniqueItems");
    }
    std::vector<Part> leading;
    leading.reserve(tuple_size);
    for (size_t index = 0; index < tuple_size; ++index) leading.push_back(item(index));
    return syntax_.array(leading, item(tuple_size), count.min, count.max);
  }

  Part object(const Schemas& schemas) {
    const std::vector<PropertySchemas> sources = property_sources(schemas);
    const Language keys = allowed_keys(schemas);
    const auto names = property_names(schemas);
    std::vector<JsonSyntax::Member> named;
    for (const auto& [name, required] : names) {
      const auto matches = [this, key = name](Language language) {
        budget_.check_time();
        return languages_.contains(language, key);
      };
      const Part key = matches(keys) ? program_.text(Json(name).dump()) : program_.nothing();
      named.push_back({key, value(value_schemas(sources, name, matches)), required});
    }

    const CountRange count = count_range(schemas, "minProperties", "maxProperties");
    if (count.min > std::max<size_t>(1, std::ranges::count(named, true, &JsonSyntax::Member::required))) {
      refuse(schemas, "minProperties", "above 1, it must be met by required keys");
    }
    if (count.max < named.size()) refuse(schemas, "maxProperties", "it is below the number of named keys");
    const uint32_t max_others = count.max == kUnbounded ? kUnbounded : count.max - named.size();
    return syntax_.object(named, other_members(schemas, sources, keys), max_others, count.min == 0);
  }

  std::vector<PropertySchemas> property_sources(const Schemas& schemas) {
    std::vector<PropertySchemas> sources;
    for (const Json* schema : schemas) {
      PropertySchemas& source = sources.emplace_back();
      source.additional = find_keyword(*schema, "additionalProperties");
      if (const Json* named = find_keyword(*schema, "properties")) {
        for (auto item = named->begin(); item != named->end(); ++item) source.named[item.key()] = &*item;
      }
      if (const Json* patterns = find_keyword(*schema, "patternProperties")) {
        for (const auto& item : patterns->items())
          source.by_pattern.emplace_back(matching(item.key()), &item.value());
      }
    }
    return sources;
  }

  Language allowed_keys(const Schemas& schemas) {
    std::vector<Language> options;
    for (const Schemas& flat : reader_.alternatives(keyword_values(schemas, "propertyNames"))) {
      budget_.check_time();
      if ((allowed_types(flat) & kString) == 0) continue;
      const auto values = listed_values(flat);
      std::vector<Language> listed(values ? 0 : 1, Languages::kEverything);
      for (const Json* key : values.value_or(Schemas())) {
        if (key->is_string()) listed.push_back(languages_.exactly(key->get<std::string_view>()));
      }
      options.push_back(languages_.all_of({bounded_strings(flat), languages_.any_of(listed)}));
    }
    return languages_.any_of(options);
  }

  // One kind of member for each key pattern, and one for keys that match none if the schema invites them.
  std::vector<JsonSyntax::Member> other_members(const Schemas& schemas,
                                                const std::vector<PropertySchemas>& sources, Language keys) {
    std::set<Language> patterns;
    bool invited = false;
    for (const PropertySchemas& source : sources) {
      for (const auto& [pattern, schema] : source.by_pattern) patterns.insert(pattern);
      invited |= source.additional != nullptr && *source.additional != false;
    }
    std::vector<std::optional<Language>> kinds(patterns.begin(), patterns.end());
    if (invited || (patterns.empty() && keyword_values(schemas, "properties").empty())) kinds.emplace_back();

    std::vector<JsonSyntax::Member> members;
    for (const std::optional<Language>& kind : kinds) {
      std::vector<Language> taken;
      for (const auto& [name, required] : property_names(schemas)) taken.push_back(languages_.exactly(name));
      std::ranges::copy_if(patterns, std::back_inserter(taken),
                           [&](Language pattern) { return pattern != kind; });
      const Language key = languages_.all_of(
          {keys, kind.value_or(Languages::kEverything), languages_.complement(languages_.any_of(taken))});
      const auto matches = [&](Language pattern) { return pattern == kind; };
      members.push_back({syntax_.string(key), value(value_schemas(sources, std::nullopt, matches))});
    }
    return members;
  }

  JsonSyntax& syntax_;
  ProgramBuilder& program_ = syntax_.program();
  Languages& languages_ = syntax_.languages();
  const SchemaBudget& budget_;
  SchemaReader reader_;
  std::map<Schemas, Part> parts_;
  std::deque<std::pair<Schemas, Part>> pending_;
};

}  // namespace

Part compile_schema(JsonSyntax& syntax, const Json& schema, const Json& document, SchemaBudget& budget) {
  return SchemaCompiler(syntax, document, budget).compile(schema);
}

}  // namespace stoker::grammar
