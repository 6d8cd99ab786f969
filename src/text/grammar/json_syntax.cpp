#include "text/grammar/json_syntax.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "text/grammar/pattern.h"

namespace stoker::grammar {
namespace {

constexpr uint32_t kMaxIndent = 40;
constexpr uint32_t kMaxBareKey = 64;
constexpr std::string_view kBareKeyBytes =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.$";

uint32_t fewer(uint32_t count, uint32_t taken) {
  return count == kUnbounded ? count : count - std::min(count, taken);
}

std::string json_escape(char32_t character) {
  const size_t index = std::u32string_view(U"\"\\\b\f\n\r\t").find(character);
  if (index != std::u32string_view::npos) return {'\\', "\"\\bfnrt"[index]};
  return fmt::format("\\u{:04x}", static_cast<uint32_t>(character));
}

std::string json_quoted(std::string_view text) {
  std::string spelled = "\"";
  for (const char byte : text) {
    const bool needs_escape = static_cast<uint8_t>(byte) < 0x20 || byte == '"' || byte == '\\';
    spelled += needs_escape ? json_escape(byte) : std::string(1, byte);
  }
  return spelled + '"';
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

JsonSyntax::JsonSyntax(ProgramBuilder& program, std::optional<Part> raw_quote)
    : program_(program),
      quote_(program.text("\"")),
      raw_quote_(raw_quote),
      gap_(make_gap(program)),
      comma_(program.sequence({program.text(","), gap_})),
      colon_(program.sequence({program.text(":"), program.optional(program.text(" "))})) {}

Part JsonSyntax::any_value() {
  if (any_value_) return *any_value_;
  const Part value = any_value_.emplace(program_.declare());
  program_.define(value, program_.choice({any_object(), array({}, value, {}), string(Languages::kEverything),
                                          number({}), program_.one_of({"true", "false", "null"})}));
  return value;
}

Part JsonSyntax::any_object() {
  const FreeMember any{Languages::kEverything, any_value()};
  return object({}, {&any, 1}, {});
}

Part JsonSyntax::string(Language content, CountRange length, Spelling spelling) {
  const std::tuple key{content, length, spelling};
  if (const auto known = strings_.find(key); known != strings_.end()) return known->second;
  const Part inside = string_content(content, length, spelling);
  return strings_[key] =
             is_raw(spelling) ? in_raw_quotes(inside) : program_.sequence({quote_, inside, quote_});
}

Part JsonSyntax::string_content(Language content, CountRange length, Spelling spelling) {
  if (content == Languages::kEverything) {
    const Part character = spelling == Spelling::kAny && !raw_quote_
                               ? any_string_char()
                               : string_char(CharSet::all_characters(), is_raw(spelling));
    return program_.repeat(character, length.min, length.max);
  }
  // The upper bound is kept by counting, since it is often large and would multiply the states.
  const Language long_enough = languages_.all_of({content, languages_.with_length(length.min, kUnbounded)});
  CharAutomaton automaton = languages_.automaton(long_enough, CharSet::all_characters());
  std::vector<Part> labels;
  labels.reserve(automaton.labels.size());
  for (const CharSet& label : automaton.labels) labels.push_back(string_char(label, is_raw(spelling)));
  return program_.automaton(std::move(automaton.states), std::move(labels), length.max);
}

Part JsonSyntax::number(const NumberRules& rules) {
  if (const auto known = numbers_.find(rules); known != numbers_.end()) return known->second;
  const Part part = byte_automaton(program_, languages_, number_language(languages_, rules));
  return numbers_[rules] = part;
}

Language JsonSyntax::format(std::string_view name) {
  if (const auto known = formats_.find(name); known != formats_.end()) return known->second;
  return formats_.emplace(name, format_language(languages_, name)).first->second;
}

// Escaped only where JSON demands it.
Part JsonSyntax::string_char(const CharSet& characters, bool is_raw) {
  if (const auto known = string_chars_.find({characters, is_raw}); known != string_chars_.end())
    return known->second;
  const CharSet unescaped = is_raw ? CharSet::all_characters() : CharSet::unescaped_in_json();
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
  return string_chars_[{characters, is_raw}] = program_.choice(std::move(options));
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

Part JsonSyntax::array(std::span<const Part> leading, Part further, CountRange count) {
  const auto [min_items, max_items] = count;
  if (min_items > max_items) return program_.nothing();
  if (max_items == 0) return program_.text("[]");
  if (leading.empty()) leading = {&further, 1};
  const uint32_t fixed = std::min<size_t>(leading.size(), max_items);
  Part rest =
      program_.repeat(program_.sequence({comma_, further}), fewer(min_items, fixed), fewer(max_items, fixed));
  for (uint32_t at = fixed - 1; at > 0; --at) {
    rest = program_.sequence({comma_, leading[at], rest});
    if (at >= min_items) rest = program_.optional(rest);
  }
  return enclosed("[", program_.sequence({leading[0], rest}), "]", min_items == 0);
}

Part JsonSyntax::distinct_array(Part item, CountRange count) {
  return enclosed("[", program_.distinct(item, comma_, count), "]", count.min == 0);
}

Part JsonSyntax::object(std::vector<Member> named, std::span<const FreeMember> free, CountRange count,
                        Spelling spelling) {
  const bool may_be_empty = count.min == 0 && std::ranges::none_of(named, &Member::required);
  for (Member& member : named) {
    // The colon keeps one bare key from being the start of another.
    const bool is_bare = is_raw(spelling) && !member.key.empty() &&
                         member.key.find_first_not_of(kBareKeyBytes) == std::string::npos;
    member.key = is_bare ? member.key + ':' : json_quoted(member.key);
    if (!is_bare) member.value = after_key(member.value);
  }
  std::vector<Part> others;
  for (const auto& [key, value] : free) {
    others.push_back(program_.sequence({string(key, {}, spelling), after_key(value)}));
    if (is_raw(spelling) && key == Languages::kEverything)
      others.push_back(program_.sequence(
          {program_.repeat(program_.byte_from(kBareKeyBytes), 1, kMaxBareKey), after_key(value)}));
  }
  const Part members = program_.members(std::move(named), program_.choice(std::move(others)), comma_,
                                        count & CountRange{.min = 1});
  return enclosed("{", members, "}", may_be_empty);
}

// Only the keys must differ, so each value but the last is part of the separator.
Part JsonSyntax::distinct_object(FreeMember member, CountRange count) {
  const Part value = after_key(member.value);
  const Part key = string(member.key, {}, Spelling::kCanonical);
  const Part keys = program_.distinct(key, program_.sequence({value, comma_}), count);
  return enclosed("{", program_.sequence({keys, value}), "}", count.min == 0);
}

Part JsonSyntax::after_key(Part value) {
  if (!after_keys_.contains(value)) after_keys_[value] = program_.sequence({colon_, value});
  return after_keys_[value];
}

Part JsonSyntax::enclosed(std::string_view open, Part content, std::string_view close, bool may_be_empty) {
  const Part inside = program_.sequence({gap_, content, gap_});
  return program_.sequence(
      {program_.text(open), may_be_empty ? program_.optional(inside) : inside, program_.text(close)});
}

}  // namespace stoker::grammar
