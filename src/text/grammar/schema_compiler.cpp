#include "text/grammar/schema_compiler.h"

#include <algorithm>
#include <deque>
#include <set>

#include <nlohmann/json.hpp>

#include "text/grammar/numbers.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema_alternatives.h"
#include "text/grammar/schema_keywords.h"

namespace stoker::grammar {
namespace {

constexpr size_t kMaxProperties = 5000;  // Of one object.
constexpr int kMaxSetDepth = 3;          // Each array with `uniqueItems` reads again all that lies within it.

// Each name once, in the schemas' order, and whether it is required.
using PropertyNames = std::vector<std::pair<std::string_view, bool>>;

class SchemaCompiler {
 public:
  SchemaCompiler(JsonSyntax& syntax, const Json& document, SchemaBudget& budget)
      : syntax_(syntax), budget_(budget), reader_(document, syntax.languages(), budget) {}

  Part compile(const Json& schema) {
    const Part root = enforcing({}, {}, [&] { return value({reader_.id_of(schema)}); });
    for (; !pending_.empty(); pending_.pop_front()) {
      const auto& [place, part] = *pending_.front();
      set_depth_ = place.second;
      const Schemas& flat = place.first;
      program_.define(part, enforcing(flat, {}, [&] { return flat_value(flat); }));
    }
    reader_.throw_refusals();
    return root;
  }

 private:
  using Parts = std::map<std::pair<Schemas, int>, Part>;  // By flat schemas and the sets around their value.

  // Only declares the parts, which is what lets schemas be recursive and of any depth.
  Part value(const Schemas& schemas, int further_sets = 0) {
    std::vector<Part> options;
    for (const Schemas& flat : alternatives_.of(schemas)) {
      budget_.spend(4 + flat.size());
      const auto [entry, is_new] = parts_.try_emplace({flat, set_depth_ + further_sets});
      if (is_new) {
        entry->second = program_.declare();
        pending_.emplace_back(entry);
      }
      options.push_back(entry->second);
    }
    return program_.choice(std::move(options));
  }

  // Items of a set are compared by their text, so strings and numbers there have one spelling.
  bool is_in_set() const { return set_depth_ > 0; }
  JsonSyntax::Spelling spelling() const {
    return is_in_set() ? JsonSyntax::Spelling::kCanonical : JsonSyntax::Spelling::kAny;
  }

  Part flat_value(const Schemas& flat) {
    if (flat.empty() && !is_in_set()) return syntax_.any_value();
    budget_.spend(32 + 8 * flat.size());
    const Outline outline = outlines_.of_values(flat);
    if (outline.values) {
      return enforcing(flat, {"pattern", "multipleOf", "enum", "const"},
                       [&] { return one_of(outline, flat); });
    }
    const TypeSet types = written_types(reader_, flat, outline.types);
    std::vector<Part> options;
    if ((types & (kNull | kBoolean)) != 0) options.push_back(words(flat, types));
    if ((types & kNumber) != 0) options.push_back(number(flat, types));
    if ((types & kString) != 0) options.push_back(string(flat));
    if ((types & kArray) != 0) options.push_back(array(flat));
    if ((types & kObject) != 0) {
      options.push_back(enforcing(flat, {"patternProperties", "propertyNames", "additionalProperties"},
                                  [&] { return object(flat); }));
    }
    return program_.choice(std::move(options));
  }

  // If `make` cannot do it, refuses the first of the `suspects` that is there.
  template <typename Make>
  Part enforcing(const Schemas& flat, std::initializer_list<std::string_view> suspects, Make make) {
    try {
      return make();
    } catch (const Unenforceable& error) {
      const auto blame = [&](std::string_view keyword) { return refuse(flat, keyword, error.what()); };
      if (std::ranges::any_of(suspects, blame) && !languages_.is_exhausted()) return program_.nothing();
      reader_.throw_refusals();
      fail("the schema's patterns, formats and bounds cannot be enforced together: {}", error.what());
    }
  }

  bool refuse(const Schemas& flat, std::string_view keyword, std::string_view reason) {
    for (const SchemaId id : flat) {
      const Json* source = reader_[id].source;
      if (source == nullptr) continue;
      budget_.spend(source->size());
      if (!source->contains(keyword)) continue;
      reader_.refuse(*source, keyword, reason);
      return true;
    }
    return false;
  }

  CountRange count_range(const Schemas& flat, CountRange Schema::* range) {
    CountRange result;
    for (const SchemaId id : flat) result = result & reader_[id].*range;
    return result;
  }

  std::vector<const Json*> excluded_values(const Schemas& flat, TypeSet types) {
    std::vector<const Json*> values;
    for (const SchemaId id : flat) {
      budget_.spend(reader_[id].excluded.size());
      for (const uint32_t value : reader_[id].excluded) {
        if ((type_of(reader_.scalar(value)) & types) != 0) values.push_back(&reader_.scalar(value));
      }
    }
    return values;
  }

  Part one_of(const Outline& outline, const Schemas& flat) {
    const Language strings = (outline.types & kString) != 0 ? bounded_strings(flat) : Languages::kNothing;
    const Language numbers =
        (outline.types & kNumber) != 0 ? numbers_within(languages_, number_rules(flat)) : Languages::kNothing;
    std::vector<std::string> texts;
    std::vector<std::string> raw_strings;
    for (const uint32_t listed : *outline.values) {
      const Json& value = reader_.scalar(listed);
      // Before draft 6, 1.0 is no integer.
      const bool is_decimal = value.is_number() && (is_in_set() || outline.types == kInteger);
      std::string text = is_decimal ? decimal_text(value) : value.dump();
      budget_.spend(8 + text.size() / 4);
      if (value.is_string() && !languages_.contains(strings, value.get<std::string_view>())) continue;
      if (value.is_number() && !languages_.contains(numbers, decimal_text(value))) continue;
      const bool is_raw = value.is_string() && syntax_.is_raw(spelling());
      is_raw ? raw_strings.push_back(value.get<std::string>()) : texts.push_back(std::move(text));
    }
    const Part plain = program_.one_of(std::move(texts));
    if (raw_strings.empty()) return plain;
    return program_.choice({plain, syntax_.in_raw_quotes(program_.one_of(std::move(raw_strings)))});
  }

  Part words(const Schemas& flat, TypeSet types) {
    std::vector<std::string> texts;
    if ((types & kBoolean) != 0) texts = {"true", "false"};
    if ((types & kNull) != 0) texts.emplace_back("null");
    for (const Json* value : excluded_values(flat, kNull | kBoolean)) std::erase(texts, value->dump());
    return program_.one_of(std::move(texts));
  }

  NumberRules number_rules(const Schemas& flat) {
    NumberRules rules;
    for (const SchemaId id : flat) {
      std::ranges::copy(reader_[id].numbers.bounds, std::back_inserter(rules.bounds));
      std::ranges::copy(reader_[id].numbers.divisors, std::back_inserter(rules.divisors));
    }
    return rules;
  }

  Part number(const Schemas& flat, TypeSet types) {
    NumberRules rules = number_rules(flat);
    rules.integers = (types & kInteger) != 0;
    rules.fractions = (types & kFraction) != 0;
    rules.exponents = !is_in_set();
    for (const Json* value : excluded_values(flat, kNumber)) rules.excluded.push_back(decimal_text(*value));
    return enforcing(flat, {"multipleOf", "maximum", "minimum", "exclusiveMaximum", "exclusiveMinimum"},
                     [&] { return syntax_.number(rules); });
  }

  Part string(const Schemas& flat) {
    return enforcing(flat, {"pattern", "format"}, [&] {
      return syntax_.string(unlisted_strings(flat), count_range(flat, &Schema::length), spelling());
    });
  }

  Language string_content(const Schemas& flat) {
    std::vector<Language> demands;
    for (const SchemaId id : flat) {
      const Schema& schema = reader_[id];
      if (schema.pattern) demands.push_back(reader_.pattern(schema, "pattern", *schema.pattern));
      if (schema.excluded_pattern)
        demands.push_back(languages_.complement(
            reader_.pattern(schema, "pattern", *schema.excluded_pattern, Match::kPossible)));
      if (schema.format) demands.push_back(syntax_.format(*schema.format));
    }
    return languages_.all_of(demands);
  }

  Language unlisted_strings(const Schemas& flat) {
    std::vector<Language> excluded;
    for (const Json* value : excluded_values(flat, kString))
      excluded.push_back(languages_.exactly(value->get<std::string_view>()));
    return languages_.all_of({string_content(flat), languages_.complement(languages_.any_of(excluded))});
  }

  Language bounded_strings(const Schemas& flat) {
    const CountRange length = count_range(flat, &Schema::length);
    return languages_.all_of({unlisted_strings(flat), languages_.with_length(length.min, length.max)});
  }

  Schemas item_schemas(const Schemas& flat, size_t index) {
    budget_.spend(flat.size());
    Schemas result;
    for (const SchemaId id : flat) {
      if (const auto item = reader_[id].item(index)) result.push_back(*item);
    }
    return result;
  }

  // A tuple is written whole, and nothing after it, unless the schema says otherwise.
  CountRange item_count(const Schemas& flat) {
    CountRange count = count_range(flat, &Schema::item_count);
    uint32_t whole = 0;
    bool has_minimum = false;
    bool goes_on = false;
    for (const SchemaId id : flat) {
      const Schema& schema = reader_[id];
      if (schema.source != nullptr) whole = std::max<size_t>(whole, schema.tuple.size());
      has_minimum |= schema.states_min_items;
      goes_on |= schema.further_items.has_value();
    }
    if (whole == 0) return count;
    for (uint32_t index = 0; index < whole; ++index) {
      if (index == count.max || alternatives_.of(item_schemas(flat, index)).empty()) whole = index;
    }
    if (!has_minimum) count.min = std::max(count.min, whole);
    if (!goes_on) count.max = std::min(count.max, std::max(whole, count.min));
    return count;
  }

  Part array(const Schemas& flat) {
    CountRange count = item_count(flat);
    size_t tuple_size = 0;
    bool is_set = false;
    for (const SchemaId id : flat) {
      tuple_size = std::max(tuple_size, reader_[id].tuple.size());
      is_set |= reader_[id].unique_items;
    }
    if (is_set && set_depth_ == kMaxSetDepth) count.max = std::min(count.max, 1U);
    if (is_set && count.max > 1) return set(flat, tuple_size, count);
    std::vector<Part> leading;
    leading.reserve(tuple_size);
    for (size_t index = 0; index < tuple_size; ++index) leading.push_back(value(item_schemas(flat, index)));
    return syntax_.array(leading, value(item_schemas(flat, tuple_size)), count);
  }

  // One schema serves all items of a set, so a tuple's only item, or a demand on the first, holds for them
  // all.
  Part set(const Schemas& flat, size_t tuple_size, CountRange count) {
    if (tuple_size > 1) refuse(flat, "uniqueItems", "it is set on a tuple");
    if (count.min > kMaxDistinctItems)
      refuse(flat, "uniqueItems", fmt::format("such an array holds at most {} items", kMaxDistinctItems));
    Schemas item = item_schemas(flat, 0);
    if (tuple_size > 0) std::ranges::copy(item_schemas(flat, 1), std::back_inserter(item));
    const Part distinct = syntax_.distinct_array(value(item, 1), count);
    if (tuple_size == 0) return distinct;
    return program_.choice(
        {distinct, syntax_.array({}, value(item_schemas(flat, 0)), count & CountRange{.max = 1})});
  }

  PropertyNames property_names(const Schemas& flat) {
    PropertyNames names;
    std::map<std::string_view, size_t> places;
    const auto note = [&](std::string_view name, bool required) {
      budget_.spend(8 + name.size() / 4);
      const auto [place, is_new] = places.try_emplace(name, names.size());
      if (is_new) names.emplace_back(name, false);
      names[place->second].second |= required;
    };
    for (const SchemaId id : flat) {
      for (const std::string_view name : reader_[id].names) note(name, false);
    }
    for (const SchemaId id : flat) {
      for (const std::string_view name : reader_[id].required) note(name, true);
    }
    if (names.size() > kMaxProperties)
      fail("an object has {} properties; the limit is {}", names.size(), kMaxProperties);
    return names;
  }

  // A key that only a condition requires is optional to the model, which would lose it by writing it late.
  std::set<std::string_view> ordered_names(const Schemas& flat) {
    std::set<std::string_view> names;
    for (const SchemaId id : flat) {
      const Schema& schema = reader_[id];
      for (const std::string_view name : schema.required) {
        if (schema.source != nullptr && schema.properties.contains(name)) names.insert(name);
      }
    }
    return names;
  }

  Part object(const Schemas& flat) {
    const Language keys = allowed_keys(flat);
    const PropertyNames names = property_names(flat);
    const std::set<std::string_view> in_order = ordered_names(flat);
    std::vector<Member> named;
    for (const auto& [name, required] : names) {
      const Part part =
          languages_.contains(keys, name) ? value(reader_.value_schemas(flat, name)) : program_.nothing();
      named.push_back({std::string(name), part, required, in_order.contains(name)});
    }

    const CountRange count = count_range(flat, &Schema::key_count);
    const std::vector<JsonSyntax::FreeMember> free =
        free_members(flat, names, keys, count.min > names.size());
    if (count.min > names.size() + 1 && !free.empty()) {
      if (names.empty() && count.min <= kMaxDistinctItems && free.size() == 1)
        return syntax_.distinct_object(free[0], count);
      refuse(flat, "minProperties",
             "it takes several free keys beside named ones, of several patterns, or over 1000");
    }
    return syntax_.object(std::move(named), free, count, spelling());
  }

  Language allowed_keys(const Schemas& flat) {
    Schemas demands;
    for (const SchemaId id : flat) {
      if (reader_[id].property_names) demands.push_back(*reader_[id].property_names);
    }
    std::vector<Language> options;
    for (const Schemas& key : alternatives_.of(demands)) {
      const auto [types, values] = outlines_.of_values(key);
      if ((types & kString) == 0) continue;
      std::vector<Language> listed(values ? 0 : 1, Languages::kEverything);
      for (const uint32_t value : values.value_or(Scalars())) {
        const Json& name = reader_.scalar(value);
        if (name.is_string()) listed.push_back(languages_.exactly(name.get<std::string_view>()));
      }
      options.push_back(languages_.all_of({bounded_strings(key), languages_.any_of(listed)}));
    }
    return languages_.any_of(options);
  }

  // One kind of member for each key pattern, and one for keys that match none if the schema invites them.
  std::vector<JsonSyntax::FreeMember> free_members(const Schemas& flat, const PropertyNames& names,
                                                   Language keys, bool are_needed) {
    std::map<Language, std::pair<const Schema*, std::string_view>> patterns;
    bool is_invited = false;
    bool is_open = true;
    for (const SchemaId id : flat) {
      const Schema& schema = reader_[id];
      for (const auto& [text, value] : schema.pattern_properties)
        patterns.try_emplace(reader_.pattern(schema, "patternProperties", text), &schema, text);
      is_invited |= schema.additional_properties.value_or(kFalseSchema) != kFalseSchema;
      is_open &= !schema.lists_properties;
    }
    std::vector<std::optional<Language>> kinds;
    kinds.reserve(patterns.size() + 1);
    for (const auto& [pattern, source] : patterns) kinds.emplace_back(pattern);
    if (is_invited || (patterns.empty() && (is_open || are_needed))) kinds.emplace_back();

    std::vector<JsonSyntax::FreeMember> members;
    for (const std::optional<Language>& kind : kinds) {
      const Schemas demands = free_value_schemas(flat, kind);
      if (alternatives_.of(demands).empty()) continue;
      std::vector<Language> taken;
      for (const auto& [name, required] : names) taken.push_back(languages_.exactly(name));
      for (const auto& [pattern, source] : patterns) {
        if (pattern != kind)
          taken.push_back(
              reader_.pattern(*source.first, "patternProperties", source.second, Match::kPossible));
      }
      const Language key = languages_.all_of(
          {keys, kind.value_or(Languages::kEverything), languages_.complement(languages_.any_of(taken))});
      members.push_back({key, value(demands)});
    }
    return members;
  }

  // For keys that match this pattern and no other.
  Schemas free_value_schemas(const Schemas& flat, std::optional<Language> pattern) {
    budget_.spend(flat.size());
    Schemas result;
    for (const SchemaId id : flat) {
      const Schema& schema = reader_[id];
      const size_t before = result.size();
      for (const auto& [text, value] : schema.pattern_properties) {
        if (reader_.pattern(schema, "patternProperties", text) == pattern) result.push_back(value);
      }
      if (result.size() == before && schema.additional_properties)
        result.push_back(*schema.additional_properties);
    }
    return result;
  }

  JsonSyntax& syntax_;
  ProgramBuilder& program_ = syntax_.program();
  Languages& languages_ = syntax_.languages();
  SchemaBudget& budget_;
  SchemaReader reader_;
  SchemaOutlines outlines_{reader_, budget_};
  SchemaAlternatives alternatives_{reader_, outlines_, budget_};
  Parts parts_;
  std::deque<Parts::const_iterator> pending_;
  int set_depth_ = 0;  // Of the value that is being defined.
};

}  // namespace

Part compile_schema(JsonSyntax& syntax, const Json& schema, const Json& document, SchemaBudget& budget) {
  return SchemaCompiler(syntax, document, budget).compile(schema);
}

}  // namespace stoker::grammar
