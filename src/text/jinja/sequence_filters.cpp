// Jinja's filters on lists and dicts.

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace stoker::jinja {
namespace {

Value make_generator(const Call& call, std::vector<Value> items) {
  return call.arena.make_list(std::move(items), List::Kind::kGenerator);
}

// Follows a path such as "function.name" or "0"; None leads to the item itself. A missing
// part is replaced by `fallback`, if there is one.
Value follow_path(Arena& arena, Value item, const Value& path, const Value* fallback = nullptr) {
  const auto descend = [&](const Value& key) {
    item = get_item(arena, item, key);
    if (fallback && item.is_undefined()) item = *fallback;
    return item;
  };
  if (path.is_none()) return item;
  if (!path.is_string()) return descend(path);
  for (std::string_view rest = path.text().bytes();;) {
    const std::string_view part = rest.substr(0, rest.find('.'));
    size_t index = 0;
    const bool is_index = !part.empty() && std::from_chars(part.begin(), part.end(), index).ptr == part.end();
    descend(is_index ? Value(index) : Value(part));
    if (part.size() == rest.size()) return item;
    rest.remove_prefix(part.size() + 1);
  }
}

// Applies the filter or test that the argument at `position` names, with the arguments after it.
Value apply_named(const Call& call, Builtin (*find)(std::string_view), size_t position, const Value& item) {
  const std::string_view name = call.get(position, "").text().bytes();
  const Builtin builtin = find(name);
  if (!builtin) fail("the filter or test '{}' is not supported", name);
  return builtin({call.arena, item, call.arguments.subspan(position + 1), call.keywords});
}

// Jinja's lazy filters take any false value for an empty list.
std::span<const Value> items_or_nothing(const Call& call) {
  return call.self.is_truthy() ? call.scan_items() : std::span<const Value>();
}

template <bool kKeepsMatches, bool kByAttribute>
Value select_items(const Call& call) {
  constexpr size_t kTestPosition = kByAttribute ? 1 : 0;
  std::vector<Value> kept;
  for (const Value& item : items_or_nothing(call)) {
    Value verdict = kByAttribute ? follow_path(call.arena, item, call.get(0, "attribute")) : item;
    if (call.positional().size() > kTestPosition)
      verdict = apply_named(call, find_test, kTestPosition, verdict);
    if (verdict.is_truthy() == kKeepsMatches) kept.push_back(item);
  }
  return make_generator(call, std::move(kept));
}

Value map_items(const Call& call) {
  const Value* path = call.positional().empty() ? call.find_keyword("attribute") : nullptr;
  const Value* fallback = call.find_keyword("default");
  std::vector<Value> mapped;
  for (const Value& item : items_or_nothing(call)) {
    mapped.push_back(path ? follow_path(call.arena, item, *path, fallback)
                          : apply_named(call, find_filter, 0, item));
  }
  return make_generator(call, std::move(mapped));
}

Value join_items(const Call& call) {
  const Text between = to_string(call.arena, call.get(0, "d", "")).text();
  const Value path = call.get(1, "attribute", None());
  Writer out(call.arena);
  Text separator;
  for (const Value& item : call.scan_items()) {
    print(out.add(std::exchange(separator, between)), follow_path(call.arena, item, path));
  }
  return out.finish();
}

// Each item with the key by which it is sorted or told apart.
std::vector<Dict::Entry> with_keys(const Call& call, const Value& case_sensitive, const Value& path) {
  std::vector<Dict::Entry> keyed;
  for (const Value& item : call.scan_items()) {
    Value key = follow_path(call.arena, item, path);
    if (key.is_string() && !case_sensitive.is_truthy()) key = string_methods().at("lower")({call.arena, key});
    keyed.push_back({key, item});
  }
  return keyed;
}

std::vector<Value> sorted_items(const Call& call, const Value& case_sensitive, const Value& path,
                                bool reverse) {
  std::vector<Dict::Entry> keyed = with_keys(call, case_sensitive, path);
  std::ranges::stable_sort(keyed, [&](const Dict::Entry& a, const Dict::Entry& b) {
    return order(call.arena, reverse ? b.key : a.key, reverse ? a.key : b.key) < 0;
  });
  std::vector<Value> items(keyed.size());
  std::ranges::transform(keyed, items.begin(), &Dict::Entry::value);
  return items;
}

Value sort_items(const Call& call) {
  return call.arena.make_list(sorted_items(call, call.get(1, "case_sensitive", false),
                                           call.get(2, "attribute", None()),
                                           call.get(0, "reverse", false).is_truthy()));
}

Value sort_entries(const Call& call) {
  const Call pairs{call.arena, call.arena.make_list(pairs_of(call.arena, call.self.dict()))};
  const int part = call.get(1, "by", "key").text().bytes() == "value" ? 1 : 0;
  return call.arena.make_list(sorted_items(pairs, call.get(0, "case_sensitive", false), part,
                                           call.get(2, "reverse", false).is_truthy()));
}

template <bool kLargest>
Value extreme_item(const Call& call) {
  const std::vector<Value> items =
      sorted_items(call, call.get(0, "case_sensitive", false), call.get(1, "attribute", None()), kLargest);
  return items.empty() ? Value() : items.front();
}

Value unique_items(const Call& call) {
  Dict seen;
  std::vector<Value> kept;
  for (const auto& [key, item] :
       with_keys(call, call.get(0, "case_sensitive", false), call.get(1, "attribute", None()))) {
    call.arena.spend(1);
    if (seen.find(key)) continue;
    seen.set(key, true);
    kept.push_back(item);
  }
  return make_generator(call, std::move(kept));
}

Value sum_items(const Call& call) {
  const Value path = call.get(0, "attribute", None());
  Value sum = call.get(1, "start", 0);
  for (const Value& item : call.scan_items()) sum = add(call.arena, sum, follow_path(call.arena, item, path));
  return sum;
}

Value reverse_items(const Call& call) {
  if (call.self.is_string()) return get_slice(call.arena, call.self, None(), None(), -1);
  const std::span<const Value> items = call.scan_items();
  return make_generator(call, {items.rbegin(), items.rend()});
}

Value as_list(const Call& call) {
  if (call.self.is_list()) {
    List list = call.self.list();
    list.kind = List::Kind::kList;
    return list;
  }
  const std::span<const Value> items = call.scan_items();
  return call.arena.make_list({items.begin(), items.end()});
}

template <bool kLast>
Value end_item(const Call& call) {
  const std::span<const Value> items = iterate(call.arena, call.self);
  if (items.empty()) return {};
  return kLast ? items.back() : items.front();
}

Value entries_filter(const Call& call) {
  if (call.self.is_undefined()) return make_generator(call, {});
  return make_generator(call, pairs_of(call.arena, call.self.dict()));
}

Value length_filter(const Call& call) { return length_of(call.arena, call.self); }

}  // namespace

const Builtins& sequence_filters() {
  static const Builtins kFilters = {
      {"select", select_items<true, false>},
      {"reject", select_items<false, false>},
      {"selectattr", select_items<true, true>},
      {"rejectattr", select_items<false, true>},
      {"map", map_items},
      {"join", join_items},
      {"sort", sort_items},
      {"dictsort", sort_entries},
      {"min", extreme_item<false>},
      {"max", extreme_item<true>},
      {"unique", unique_items},
      {"sum", sum_items},
      {"reverse", reverse_items},
      {"list", as_list},
      {"first", end_item<false>},
      {"last", end_item<true>},
      {"items", entries_filter},
      {"length", length_filter},
      {"count", length_filter},
  };
  return kFilters;
}

}  // namespace stoker::jinja
