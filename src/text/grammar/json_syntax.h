#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "text/grammar/languages.h"
#include "text/grammar/numbers.h"
#include "text/grammar/program.h"

namespace stoker::grammar {

// JSON's notation as parts of a program. White space is what printers write, and never endless: nothing, one
// space, or a line feed and an indent.
class JsonSyntax {
 public:
  // A member whose key is any string of a language.
  struct FreeMember {
    Language key;
    Part value;
  };

  // kCanonical gives each string one spelling, with escapes only where JSON demands them.
  enum class Spelling : uint8_t { kAny, kCanonical };

  // Borrows the program. With a `raw_quote`, it is Gemma's notation: strings stand between two of those with
  // no escapes, and simple keys are bare. kCanonical remains JSON's.
  explicit JsonSyntax(ProgramBuilder& program, std::optional<Part> raw_quote = {});

  ProgramBuilder& program() { return program_; }
  Languages& languages() { return languages_; }

  Part any_value();
  Part any_object();

  // Lengths count code points. Both throw Unenforceable.
  Part string(Language content, CountRange length = {}, Spelling spelling = Spelling::kAny);
  Part number(const NumberRules& rules);

  bool is_raw(Spelling spelling) const { return raw_quote_ && spelling == Spelling::kAny; }
  Part in_raw_quotes(Part content) { return program_.sequence({*raw_quote_, content, *raw_quote_}); }

  Language format(std::string_view name);  // A known one.

  // `leading` are the first items, one each; `further` is any item after them.
  Part array(std::span<const Part> leading, Part further, CountRange count);
  Part distinct_array(Part item, CountRange count);  // `item` is as ProgramBuilder::distinct wants it.

  // The `named` members, whose keys are given without quotes, as GrammarBuilder::any_order has them. The
  // `free` ones come after all that are required, and may repeat a key.
  Part object(std::vector<Member> named, std::span<const FreeMember> free, CountRange count,
              Spelling spelling = Spelling::kAny);
  Part distinct_object(FreeMember member, CountRange count);  // No key comes twice.

 private:
  Part string_char(const CharSet& characters, bool is_raw = false);
  Part any_string_char();
  Part string_content(Language content, CountRange length, Spelling spelling);
  Part after_key(Part value);
  Part enclosed(std::string_view open, Part content, std::string_view close, bool may_be_empty);

  ProgramBuilder& program_;
  Languages languages_;
  Part quote_;
  std::optional<Part> raw_quote_;
  Part gap_;
  Part comma_;
  Part colon_;
  std::optional<Part> any_value_;
  std::optional<Part> any_string_char_;
  std::map<std::pair<CharSet, bool>, Part> string_chars_;
  // Alternatives that share a part are followed as one while they are inside it.
  std::map<std::tuple<Language, CountRange, Spelling>, Part> strings_;
  std::map<Part, Part> after_keys_;
  std::map<NumberRules, Part> numbers_;
  std::map<std::string, Language, std::less<>> formats_;
};

// Strings of the language, which are within ASCII or else stand for bytes.
Part byte_automaton(ProgramBuilder& program, Languages& languages, Language language);

}  // namespace stoker::grammar
