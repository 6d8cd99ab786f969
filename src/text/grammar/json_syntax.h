#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include "text/grammar/languages.h"
#include "text/grammar/program.h"

namespace stoker::grammar {

// JSON's notation as parts of a program. White space is what printers write, and never endless: nothing, one
// space, or a line feed and an indent.
class JsonSyntax {
 public:
  struct Member {
    Part key;
    Part value;
    bool required = false;
  };

  explicit JsonSyntax(ProgramBuilder& program);  // Borrows it.

  ProgramBuilder& program() { return program_; }
  Languages& languages() { return languages_; }

  Part any_value();
  Part any_object();

  // Lengths count code points. Both throw Unenforceable.
  Part string(Language content, uint32_t min_length = 0, uint32_t max_length = kUnbounded);
  Part number(Language spellings);

  // `leading` are the first items, one each; `further` is any item after them.
  Part array(std::span<const Part> leading, Part further, uint32_t min_items, uint32_t max_items);

  // The `named` members in their order, then up to `max_others` of any of the `others`.
  Part object(std::span<const Member> named, std::span<const Member> others, uint32_t max_others,
              bool may_be_empty);

 private:
  Part string_char(const CharSet& characters);
  Part any_string_char();
  Part member(const Member& member);
  Part enclosed(std::string_view open, Part content, std::string_view close, bool may_be_empty);

  ProgramBuilder& program_;
  Languages languages_;
  Part quote_;
  Part gap_;
  Part comma_;
  Part colon_;
  std::optional<Part> any_value_;
  std::optional<Part> any_string_char_;
  std::map<CharSet, Part> string_chars_;
  std::map<std::pair<Language, uint32_t>, Part> string_contents_;  // By language and most characters.
  std::map<Language, Part> numbers_;
};

// Strings of the language, which are within ASCII or else stand for bytes.
Part byte_automaton(ProgramBuilder& program, Languages& languages, Language language);

}  // namespace stoker::grammar
