#include "text/jinja/access.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/builtins.h"

namespace stoker::jinja {
namespace {

const Value* find_field(const Value& object, const Value& key) {
  if (object.is_dict()) return object.dict().find(key);
  if (const auto* space = object.get_if<Namespace*>()) return (*space)->fields.find(key);
  return nullptr;
}

Value character_of(Arena& arena, Text text, int64_t index) {
  const auto length = static_cast<int64_t>(length_of(arena, text));
  if (index < -length || index >= length) return {};
  const size_t begin = offset_of_character(text.bytes(), index);
  return text.slice(begin, begin + character_at(text.bytes(), begin).size);
}

Value slice_list(Arena& arena, const List& list, const Value& start, const Value& stop, int64_t step) {
  const int64_t size = list.size;
  const int64_t lowest = step < 0 ? -1 : 0;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is_none()) return fallback;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, lowest + size);
  };
  const int64_t first = resolve(start, step < 0 ? size - 1 : 0);
  const int64_t last = resolve(stop, step < 0 ? -1 : size);
  if (step == 1) {
    const auto count = static_cast<uint32_t>(std::max<int64_t>(last - first, 0));
    return List{list.store, static_cast<uint32_t>(list.begin + first), count, list.kind};
  }
  step = std::clamp(step, -size - 1, size + 1);
  std::vector<Value> picked;
  for (int64_t i = first; step < 0 ? i > last : i < last; i += step) picked.push_back(list.items()[i]);
  return arena.make_list(std::move(picked), list.kind);
}

Value slice_text(Arena& arena, Text text, const Value& start, const Value& stop, int64_t step) {
  if (step == 1) {
    arena.spend_on_scan(text.size());
    const size_t begin = start.is_none() ? 0 : offset_of_character(text.bytes(), start.integer());
    const size_t end = stop.is_none() ? text.size() : offset_of_character(text.bytes(), stop.integer());
    return text.slice(begin, std::max(begin, end));
  }
  const std::span<const Value> characters = iterate(arena, text);
  const Value all = arena.make_list({characters.begin(), characters.end()});
  Writer out(arena);
  for (const Value& character : iterate(arena, slice_list(arena, all.list(), start, stop, step))) {
    out.add(character.text());
  }
  return out.finish();
}

}  // namespace

Value get_attribute(Arena& arena, const Value& object, std::string_view name) {
  if (object.is_undefined()) object.refuse("an object");
  if (const Builtin method = find_method(object, name)) {
    return &std::as_const(arena.keep(Function{.builtin = method, .self = object}));
  }
  if (const auto* loop = object.get_if<Loop*>()) return (*loop)->attribute(name);
  const Value* field = find_field(object, name);
  return field ? *field : Undefined{name};
}

Value get_item(Arena& arena, const Value& object, const Value& key) {
  if (object.is_undefined()) object.refuse("an object");
  arena.spend_on_scan(key.is_string() ? key.text_size() : 0);
  if (const Value* field = find_field(object, key)) return *field;
  if (key.is_string()) return get_attribute(arena, object, key.text().bytes());
  if (!key.is_integral()) return {};
  if (object.is_string()) return character_of(arena, object.text(), key.integer());
  if (!object.is_list()) return {};
  const int64_t size = object.list().size;
  const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
  return index >= 0 && index < size ? object.list().items()[index] : Value();
}

Value get_slice(Arena& arena, const Value& object, const Value& start, const Value& stop, const Value& step) {
  const int64_t stride = step.is_none() ? 1 : step.integer();
  if (stride == 0) fail("a slice's step cannot be zero");
  if (object.is_string()) return slice_text(arena, object.text(), start, stop, stride);
  return slice_list(arena, object.list(), start, stop, stride);
}

size_t length_of(Arena& arena, const Value& object) {
  if (object.is_dict()) return object.dict().entries().size();
  if (!object.is_string()) return iterate(arena, object).size();
  arena.spend_on_scan(object.text_size());
  return count_characters(object.text().bytes());
}

std::span<const Value> iterate(Arena& arena, const Value& object) {
  if (object.is_list()) return object.list().items();
  if (object.is_undefined()) return {};
  if (!object.is_dict() && !object.is_string()) object.refuse("a list, a dict or a string");

  const size_t count = length_of(arena, object);
  arena.count_memory(count, sizeof(Value));
  std::vector<Value>& items = arena.keep(std::vector<Value>());
  items.reserve(count);
  if (object.is_dict()) {
    for (const Dict::Entry& entry : object.dict().entries()) items.push_back(entry.key);
    return items;
  }
  for (Text rest = object.text(); !rest.empty();) {
    const size_t size = character_at(rest.bytes(), 0).size;
    items.emplace_back(rest.slice(0, size));
    rest = rest.from(size);
  }
  return items;
}

std::vector<Value> pairs_of(Arena& arena, const Dict& dict) {
  std::vector<Value> pairs;
  pairs.reserve(dict.entries().size());
  for (const auto& [key, value] : dict.entries()) {
    pairs.push_back(arena.make_list({key, value}, List::Kind::kTuple));
  }
  return pairs;
}

}  // namespace stoker::jinja
