#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "text/grammar/schema_budget.h"

namespace stoker::grammar {

using Json = nlohmann::ordered_json;

// Schemas that all hold of one value. With none, any value will do.
using Schemas = std::vector<const Json*>;

using TypeSet = uint8_t;
constexpr TypeSet kNull = 1;
constexpr TypeSet kBoolean = 2;
constexpr TypeSet kInteger = 4;
constexpr TypeSet kFraction = 8;
constexpr TypeSet kString = 16;
constexpr TypeSet kArray = 32;
constexpr TypeSet kObject = 64;
constexpr TypeSet kNumber = kInteger | kFraction;
constexpr TypeSet kAnyType = 127;

// Resolves references and combinations in the schemas of one document, checks their form, and collects the
// keywords that cannot be enforced. Throws Error for a malformed schema or too much work.
class SchemaReader {
 public:
  SchemaReader(const Json& document, SchemaBudget& budget) : document_(document), budget_(budget) {}

  // A value keeps `schemas` if it keeps one of the results, in which `$ref`, `allOf`, `anyOf`, `oneOf` and
  // `not` have been dealt with. Those are called flat.
  std::vector<Schemas> alternatives(const Schemas& schemas);

  void refuse(const Json& schema, std::string_view keyword, std::string_view reason = {});
  void throw_refusals() const;  // If there are any.

 private:
  using Alternatives = std::vector<Schemas>;

  Alternatives expand(const Json& schema, Alternatives so_far, int depth);
  Alternatives expand_branches(const Json& branches, const Alternatives& so_far, int depth);
  bool inspect(const Json& schema);
  const Json* resolve(const Json& schema, const std::string& reference);
  void check_exclusive(const Json& schema, int depth);
  bool are_disjoint(const Alternatives& some, const Alternatives& others, int levels, int depth);
  bool are_disjoint(const Schemas& one, const Schemas& other, int levels, int depth);
  std::string place_of(const Json& schema) const;

  const Json& document_;
  SchemaBudget& budget_;
  std::map<const Json*, bool> inspected_;  // Whether it says anything of a value by itself.
  std::set<const Json*> checked_for_overlap_;
  std::map<std::string, const Json*> references_;
  std::map<std::string, std::pair<const Json*, std::string>>
      refusals_;  // A keyword's first place and reason.
};

// These take flat schemas.

const Json* find_keyword(const Json& schema, std::string_view keyword);  // Null if it is absent.
Schemas keyword_values(const Schemas& schemas, std::string_view keyword);

TypeSet type_of(const Json& value);
TypeSet allowed_types(const Schemas& schemas);
TypeSet constrained_types(const Schemas& schemas);  // Those that some keyword is about.

// The values of an allowed type that every `enum` and `const` has; nothing if there is no such keyword.
std::optional<std::vector<const Json*>> listed_values(const Schemas& schemas);

}  // namespace stoker::grammar
