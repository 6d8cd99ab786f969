// The methods of Python's `str`.

#include <algorithm>

#include <utf8proc.h>

#include "base/error.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/format.h"

namespace stoker::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

template <bool kLeft, bool kRight>
Value strip(const Call& call) {
  Text text = call.scan_text();
  const Value set = call.get(0, "chars", None());
  const auto goes = [&](size_t begin, Character character) {
    if (set.is_none()) return is_space(character.code);
    call.arena.spend_on_scan(set.text_size());
    return find_bytes(set.text().bytes(), text.bytes().substr(begin, character.size)) != kNotFound;
  };
  while (kLeft && !text.empty()) {
    const Character first = character_at(text.bytes(), 0);
    if (!goes(0, first)) break;
    text = text.from(first.size);
  }
  while (kRight && !text.empty()) {
    const Character last = character_before(text.bytes(), text.size());
    if (!goes(text.size() - last.size, last)) break;
    text = text.slice(0, text.size() - last.size);
  }
  return text;
}

// Each comparison is charged as it is made, since all of them together may take quadratic time.
size_t find_last(Arena& arena, std::string_view haystack, std::string_view needle) {
  if (needle.empty()) return haystack.size();
  while (haystack.size() >= needle.size()) {
    const size_t last_start = haystack.size() - needle.size();
    const size_t at = haystack.rfind(needle.front(), last_start);
    arena.spend_on_scan(last_start - (at == kNotFound ? 0 : at) + needle.size());
    if (at == kNotFound || haystack.substr(at).starts_with(needle)) return at;
    haystack = haystack.substr(0, at + needle.size() - 1);
  }
  return kNotFound;
}

// The first or last separator in `text`: a given string, or a run of white space for None.
template <bool kFromEnd>
std::optional<ByteRange> find_separator(Arena& arena, std::string_view text, const Value& separator) {
  if (!separator.is_none()) {
    const std::string_view needle = separator.text().bytes();
    if (needle.empty()) fail("the separator is empty");
    const size_t at = kFromEnd ? find_last(arena, text, needle) : find_bytes(text, needle);
    return at == kNotFound ? std::nullopt : std::optional(ByteRange{at, at + needle.size()});
  }
  for (size_t done = 0; done < text.size();) {
    const size_t at = kFromEnd ? text.size() - done : done;
    const Character character = kFromEnd ? character_before(text, at) : character_at(text, at);
    if (is_space(character.code)) return ByteRange{skip_space_backwards(text, at), skip_space(text, at)};
    done += character.size;
  }
  return std::nullopt;
}

template <bool kFromEnd>
Value split(const Call& call) {
  const Value separator = call.get(0, "sep", None());
  int64_t cuts_left = call.get(1, "maxsplit", -1).integer();
  Text rest =
      separator.is_none() ? strip<!kFromEnd, kFromEnd>({call.arena, call.self}).text() : call.scan_text();
  std::vector<Value> parts;
  for (; cuts_left != 0; cuts_left -= cuts_left > 0 ? 1 : 0) {
    const std::optional<ByteRange> cut = find_separator<kFromEnd>(call.arena, rest.bytes(), separator);
    if (!cut) break;
    call.arena.count_memory(sizeof(Value));
    const Text before = rest.slice(0, cut->begin), after = rest.from(cut->end);
    parts.emplace_back(kFromEnd ? after : before);
    rest = kFromEnd ? before : after;
  }
  if (!rest.empty() || !separator.is_none()) parts.emplace_back(rest);
  if (kFromEnd) std::ranges::reverse(parts);
  return call.arena.make_list(std::move(parts));
}

bool ends_line(int32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

Value split_lines(const Call& call) {
  const Text text = call.scan_text();
  const bool keep_ends = call.get(0, "keepends", false).is_truthy();
  std::vector<Value> lines;
  size_t begin = 0;
  for (size_t at = 0; at < text.size();) {
    const Character character = character_at(text.bytes(), at);
    const size_t next = at + (text.bytes().substr(at).starts_with("\r\n") ? 2 : character.size);
    if (ends_line(character.code)) {
      call.arena.count_memory(sizeof(Value));
      lines.emplace_back(text.slice(std::exchange(begin, next), keep_ends ? next : at));
    }
    at = next;
  }
  if (begin < text.size()) lines.emplace_back(text.from(begin));
  return call.arena.make_list(std::move(lines));
}

// Calls `visit(position)` for occurrences that do not overlap, until it returns false.
void for_each_occurrence(std::string_view text, std::string_view needle, auto visit) {
  for (size_t at = 0; (at = find_bytes(text, needle, at)) != kNotFound && visit(at);) {
    if (at == text.size()) break;
    at += needle.empty() ? character_at(text, at).size : needle.size();
  }
}

Value replace(const Call& call) {
  const Text text = call.scan_text(), old = call.get(0, "old").text(), fresh = call.get(1, "new").text();
  const Value count = call.get(2, "count", None());
  uint64_t left = count.is_none() ? -1 : count.integer();
  Writer out(call.arena);
  size_t copied = 0;
  for_each_occurrence(text.bytes(), old.bytes(), [&](size_t at) {
    if (left-- == 0) return false;
    out.add(text.slice(std::exchange(copied, at + old.size()), at)).add(fresh);
    return true;
  });
  return out.add(text.from(copied)).finish();
}

Value count_occurrences(const Call& call) {
  size_t count = 0;
  for_each_occurrence(call.scan_text().bytes(), call.get(0, "sub").text().bytes(), [&](size_t) {
    call.arena.spend(1);
    ++count;
    return true;
  });
  return count;
}

template <bool kFromEnd>
Value find_position(const Call& call) {
  const std::string_view text = call.scan_text().bytes(), needle = call.get(0, "sub").text().bytes();
  const size_t begin = offset_of_character(text, call.get(1, "start", 0).integer());
  const size_t end = offset_of_character(text, call.get(2, "end", text.size()).integer());
  if (end < begin) return -1;
  const std::string_view window = text.substr(begin, end - begin);
  const size_t at = kFromEnd ? find_last(call.arena, window, needle) : find_bytes(window, needle);
  return at == kNotFound ? Value(-1) : Value(count_characters(text.substr(0, begin + at)));
}

template <bool kAtEnd>
bool has_affix(const Call& call, const Value& affix) {
  const std::string_view text = call.self.text().bytes(), wanted = affix.text().bytes();
  call.arena.spend_on_scan(16 + wanted.size());
  return kAtEnd ? text.ends_with(wanted) : text.starts_with(wanted);
}

template <bool kAtEnd>
Value has_any_affix(const Call& call) {
  if (call.arguments.size() > 1) fail("startswith() and endswith() support one argument only");
  const Value affixes = call.get(0, "affix");
  if (!affixes.is_list()) return has_affix<kAtEnd>(call, affixes);
  return std::ranges::any_of(affixes.list().items(), std::bind_front(has_affix<kAtEnd>, std::cref(call)));
}

template <bool kAtEnd>
Value remove_affix(const Call& call) {
  const Text text = call.self.text(), affix = call.get(0, "affix").text();
  if (!has_affix<kAtEnd>(call, affix)) return text;
  return kAtEnd ? text.slice(0, text.size() - affix.size()) : text.from(affix.size());
}

bool is_cased(int32_t code) { return utf8proc_tolower(code) != utf8proc_toupper(code); }

// `raise(previous)` says whether the character after `previous` is upper case; the first follows -1.
Value change_case(const Call& call, bool (*raise)(int32_t previous)) {
  Writer out(call.arena);
  int32_t previous = -1;
  for (Text rest = call.scan_text(); !rest.empty();) {
    const auto [code, size] = character_at(rest.bytes(), 0);
    const bool upper = raise(std::exchange(previous, code));
    const std::string spelling = encode_character(upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
    out.add(rest.slice(0, size).respelled(spelling));
    rest = rest.from(size);
  }
  return out.finish();
}

Value all_characters(const Call& call, bool (*holds)(int32_t code)) {
  const std::string_view text = call.scan_text().bytes();
  for (size_t at = 0; at < text.size(); at += character_at(text, at).size) {
    if (!holds(character_at(text, at).code)) return false;
  }
  return !text.empty();
}

bool is_decimal(int32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_ND; }

Value join_with_self(const Call& call) {
  Writer out(call.arena);
  Text separator;
  for (const Value& item : iterate(call.arena, call.get(0, "iterable"))) {
    out.add(std::exchange(separator, call.self.text())).add_string(item);
  }
  return out.finish();
}

}  // namespace

const Builtins& string_methods() {
  using C = const Call&;
  static const Builtins kMethods = {
      {"strip", strip<true, true>},
      {"lstrip", strip<true, false>},
      {"rstrip", strip<false, true>},
      {"split", split<false>},
      {"rsplit", split<true>},
      {"splitlines", split_lines},
      {"replace", replace},
      {"count", count_occurrences},
      {"find", find_position<false>},
      {"rfind", find_position<true>},
      {"startswith", has_any_affix<false>},
      {"endswith", has_any_affix<true>},
      {"removeprefix", remove_affix<false>},
      {"removesuffix", remove_affix<true>},
      {"join", join_with_self},
      {"format", format_with_braces},
      {"upper", [](C call) { return change_case(call, [](int32_t) { return true; }); }},
      {"lower", [](C call) { return change_case(call, [](int32_t) { return false; }); }},
      {"capitalize", [](C call) { return change_case(call, [](int32_t last) { return last < 0; }); }},
      {"title", [](C call) { return change_case(call, [](int32_t last) { return !is_cased(last); }); }},
      {"isspace", [](C call) { return all_characters(call, is_space); }},
      {"isdigit", [](C call) { return all_characters(call, is_decimal); }},
  };
  return kMethods;
}

}  // namespace stoker::jinja
