#pragma once

#include <string>
#include <vector>

#include "text/grammar/languages.h"

namespace stoker::grammar {

// Numbers are given as decimals with no exponent and no needless zeros: "-12", "0.25".
struct NumberRules {
  struct Bound {
    std::string value;
    bool is_upper = false;
    bool inclusive = true;
  };

  bool integer = false;
  std::vector<Bound> bounds;
  std::vector<std::string> divisors;
};

// Holds a decimal if it keeps the bounds and divisors. Throws Unenforceable.
Language numbers_within(Languages& languages, const NumberRules& rules);

// JSON numbers that keep the rules, also once they are rounded to doubles. Each has a limited number of
// digits, so that a model cannot go on for ever. Throws Unenforceable.
Language number_language(Languages& languages, const NumberRules& rules);

}  // namespace stoker::grammar
