#include "text/jinja/builtins.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/access.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace stoker::jinja {
namespace {

Builtin look_up(const Builtins& builtins, std::string_view name) {
  const auto found = builtins.find(name);
  return found == builtins.end() ? nullptr : found->second;
}

Value dict_get(const Call& call) {
  const Value* value = call.self.dict().find(call.get(0, "key"));
  return value ? *value : call.get(1, "default", None());
}

Value dict_items(const Call& call) { return call.arena.make_list(pairs_of(call.arena, call.self.dict())); }

template <Value Dict::Entry::* kPart>
Value dict_parts(const Call& call) {
  std::vector<Value> parts;
  for (const Dict::Entry& entry : call.self.dict().entries()) parts.push_back(entry.*kPart);
  return call.arena.make_list(std::move(parts));
}

// Every `message.role` passes here, so no table.
Builtin find_dict_method(std::string_view name) {
  if (name == "get") return dict_get;
  if (name == "items") return dict_items;
  if (name == "keys") return dict_parts<&Dict::Entry::key>;
  if (name == "values") return dict_parts<&Dict::Entry::value>;
  return nullptr;
}

auto equals_first_argument(const Call& call) {
  return std::bind_front(equal, std::ref(call.arena), call.get(0, "value"));
}

Value list_index(const Call& call) {
  const std::span<const Value> items = call.self.list().items();
  const auto found = std::ranges::find_if(items, equals_first_argument(call));
  if (found == items.end()) fail("index() does not find its value in the list");
  return found - items.begin();
}

Value list_count(const Call& call) {
  return std::ranges::count_if(call.self.list().items(), equals_first_argument(call));
}

Value loop_cycle(const Call& call) {
  if (call.arguments.empty()) fail("cycle() needs values");
  return call.arguments[(*call.self.get_if<Loop*>())->index % call.arguments.size()];
}

}  // namespace

const Value* Call::find_keyword(std::string_view name) const {
  const auto found = std::ranges::find(keywords, name);
  return found == keywords.end() ? nullptr : &arguments[positional().size() + (found - keywords.begin())];
}

Value Call::get(size_t position, std::string_view name) const {
  if (position >= positional().size() && !find_keyword(name)) fail("the argument '{}' is missing", name);
  return get(position, name, {});
}

Value Call::get(size_t position, std::string_view name, const Value& fallback) const {
  if (position < positional().size()) return arguments[position];
  const Value* named = find_keyword(name);
  return named ? *named : fallback;
}

Text Call::scan_text() const {
  const Text text = to_string(arena, self).text();
  arena.spend_on_scan(text.size());
  return text;
}

std::span<const Value> Call::scan_items() const {
  const std::span<const Value> items = iterate(arena, self);
  arena.spend(items.size());
  return items;
}

Builtin find_method(const Value& receiver, std::string_view name) {
  static const Builtins kListMethods = {{"index", list_index}, {"count", list_count}};
  switch (receiver.type()) {
    case Value::Type::kDict: return find_dict_method(name);
    case Value::Type::kString: return look_up(string_methods(), name);
    case Value::Type::kList: return look_up(kListMethods, name);
    case Value::Type::kLoop: return name == "cycle" ? loop_cycle : nullptr;
    default: return nullptr;
  }
}

Builtin find_filter(std::string_view name) {
  const Builtin filter = look_up(value_filters(), name);
  return filter ? filter : look_up(sequence_filters(), name);
}

Builtin find_test(std::string_view name) { return look_up(value_tests(), name); }
Builtin find_global(std::string_view name) { return look_up(global_functions(), name); }

}  // namespace stoker::jinja
