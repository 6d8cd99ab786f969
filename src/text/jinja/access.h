#pragma once

#include "text/jinja/arena.h"

// Looking into values, by Jinja's rules: what is missing is undefined, and looking into that throws Error.
namespace stoker::jinja {

// `object.name` prefers a method to an item of that name, and `object[key]` the reverse.
Value get_attribute(Arena& arena, const Value& object, std::string_view name);
Value get_item(Arena& arena, const Value& object, const Value& key);

// `object[start:stop:step]`, with None for a part that is left out.
Value get_slice(Arena& arena, const Value& object, const Value& start, const Value& stop, const Value& step);

size_t length_of(Arena& arena, const Value& object);

// A list's items, a dict's keys or a string's characters; nothing for an undefined value.
std::span<const Value> iterate(Arena& arena, const Value& object);

// A dict's entries as tuples.
std::vector<Value> pairs_of(Arena& arena, const Dict& dict);

}  // namespace stoker::jinja
