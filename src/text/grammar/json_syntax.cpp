#include "text/grammar/json_syntax.h"

#include <string>
#include <vector>

#include "text/grammar/numbers.h"

namespace stoker::grammar {
namespace {

constexpr uint32_t kMaxIndent = 40;

uint32_t fewer(uint32_t count, uint32_t taken) {
  return count == kUnbounded ? count : count - std::min(count, taken);
}

std::string json_escape(char32_t character) {
  const size_t index = std::u32string_view(U"\"\\\b\f\n\r\t").find(character);
  if (index != std::u32string_view::npos) return {'\\', "\"\\bfnrt"[index]};
  return fmt::format("\\u{:04x}", static_cast<uint32_t>(character));
}

Part make_gap(ProgramBuilder& program) {
  const Part indent = program.repeat(program.byte_from(" \t"), 0, kMaxIndent);
  return program.optional(
      program.choice({program.text(" "), program.sequence({program.text("\n"), indent})}));
}

}  // namespace

Part byte_automaton(ProgramBuilder& program, Languages& languages, Language language) {
  CharAutomaton automaton = languages.automaton(language, {{0, 0xFF}});
  std::vector<Part> labels;
  for (const CharSet& label : automaton.labels) {
    ByteSet bytes;
    for (const auto& [first, last] : label.ranges()) bytes |= byte_range(first, last);
    labels.push_back(program.byte_from(bytes));
  }
  return program.automaton(std::move(automaton.states), std::move(labels), kUnbounded);
}

JsonSyntax::JsonSyntax(ProgramBuilder& program)
    : program_(program),
      quote_(program.text("\"")),
      gap_(make_gap(program)),
      comma_(program.sequence({program.text(","), gap_})),
      colon_(program.sequence({program.text(":"), program.optional(program.text(" "))})) {}

Part JsonSyntax::any_value() {
  if (any_value_) return *any_value_;
  const Part value = any_value_.emplace(program_.declare());
  program_.define(
      value,
      program_.choice({any_object(), array({}, value, 0, kUnbounded), string(Languages::kEverything),
                       number(number_language(languages_, {})), program_.one_of({"true", "false", "null"})}));
  return value;
}

Part JsonSyntax::any_object() {
  const Member any{string(Languages::kEverything), any_value()};
  return object({}, {&any, 1}, kUnbounded, true);
}

Part JsonSyntax::string(Language content, uint32_t min_length, uint32_t max_length) {
  if (content == Languages::kEverything) {
    return program_.sequence({quote_, program_.repeat(any_string_char(), min_length, max_length), quote_});
  }
  // The upper bound is kept by counting, since it is often large and would multiply the states.
  const std::pair key{languages_.all_of({content, languages_.with_length(min_length, kUnbounded)}),
                      max_length};
  if (!string_contents_.contains(key)) {
    CharAutomaton automaton = languages_.automaton(key.first, CharSet::all_characters());
    std::vector<Part> labels;
    labels.reserve(automaton.labels.size());
    for (const CharSet& label : automaton.labels) labels.push_back(string_char(label));
    string_contents_[key] = program_.automaton(std::move(automaton.states), std::move(labels), max_length);
  }
  return program_.sequence({quote_, string_contents_[key], quote_});
}

Part JsonSyntax::number(Language spellings) {
  if (!numbers_.contains(spellings)) numbers_[spellings] = byte_automaton(program_, languages_, spellings);
  return numbers_[spellings];
}

// Escaped only where JSON demands it.
Part JsonSyntax::string_char(const CharSet& characters) {
  if (const auto known = string_chars_.find(characters); known != string_chars_.end()) return known->second;
  const CharSet unescaped = CharSet::unescaped_in_json();
  std::vector<std::string> escapes;
  for (char32_t character = 0; character <= '\\'; ++character) {
    if (characters.contains(character) && !unescaped.contains(character))
      escapes.push_back(json_escape(character));
  }
  std::vector<Part> options{program_.one_of(std::move(escapes))};
  ByteSet ascii;
  for (const Utf8Form& form : utf8_forms(characters & unescaped)) {
    if (form.size() == 1) {
      ascii |= byte_range(form[0].first, form[0].last);
      continue;
    }
    std::vector<Part> bytes;
    for (const auto& [first, last] : form) bytes.push_back(program_.byte_from(byte_range(first, last)));
    options.push_back(program_.sequence(std::move(bytes)));
  }
  options.push_back(program_.byte_from(ascii));
  return string_chars_[characters] = program_.choice(std::move(options));
}

// Surrogates come in pairs only, as many parsers refuse a lone one.
Part JsonSyntax::any_string_char() {
  if (any_string_char_) return *any_string_char_;
  const Part hex = program_.byte_from("0123456789abcdefABCDEF");
  const Part d = program_.byte_from("dD");
  const Part unit = program_.text("\\u");
  return any_string_char_.emplace(program_.choice({
      string_char(CharSet::unescaped_in_json()),
      program_.sequence({program_.text("\\"), program_.byte_from("\"\\/bfnrt")}),
      program_.sequence({unit, program_.byte_from("0123456789abcefABCEF"), hex, hex, hex}),
      program_.sequence({unit, d, program_.byte_from("01234567"), hex, hex}),
      program_.sequence({unit, d, program_.byte_from("89abAB"), hex, hex,  //
                         unit, d, program_.byte_from("cdefCDEF"), hex, hex}),
  }));
}

Part JsonSyntax::array(std::span<const Part> leading, Part further, uint32_t min_items, uint32_t max_items) {
  if (min_items > max_items) return program_.nothing();
  if (max_items == 0) return program_.text("[]");
  if (leading.empty()) leading = {&further, 1};
  const uint32_t count = std::min<size_t>(leading.size(), max_items);
  Part rest =
      program_.repeat(program_.sequence({comma_, further}), fewer(min_items, count), fewer(max_items, count));
  for (uint32_t at = count - 1; at > 0; --at) {
    rest = program_.sequence({comma_, leading[at], rest});
    if (at >= min_items) rest = program_.optional(rest);
  }
  return enclosed("[", program_.sequence({leading[0], rest}), "]", min_items == 0);
}

Part JsonSyntax::object(std::span<const Member> named, std::span<const Member> others, uint32_t max_others,
                        bool may_be_empty) {
  std::vector<Part> options;
  for (const Member& kind : others) options.push_back(member(kind));
  const Part other = max_others == 0 ? program_.nothing() : program_.choice(std::move(options));
  const Part later_other = program_.sequence({comma_, other});

  // The members from some point on, when one has come before and when none has.
  Part as_rest = program_.repeat(later_other, 0, max_others);
  Part as_first = program_.sequence({other, program_.repeat(later_other, 0, fewer(max_others, 1))});
  for (size_t at = named.size(); at-- > 0;) {
    const Part from_here = program_.sequence({member(named[at]), as_rest});
    const Part after_comma = program_.sequence({comma_, from_here});
    as_first = named[at].required ? from_here : program_.choice({from_here, as_first});
    as_rest = named[at].required ? after_comma : program_.choice({after_comma, as_rest});
    may_be_empty &= !named[at].required;
  }
  return enclosed("{", as_first, "}", may_be_empty);
}

Part JsonSyntax::member(const Member& member) {
  return program_.sequence({member.key, colon_, member.value});
}

Part JsonSyntax::enclosed(std::string_view open, Part content, std::string_view close, bool may_be_empty) {
  const Part inside = program_.sequence({gap_, content, gap_});
  return program_.sequence(
      {program_.text(open), may_be_empty ? program_.optional(inside) : inside, program_.text(close)});
}

}  // namespace stoker::grammar
