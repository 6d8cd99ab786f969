#include "text/jinja/value.h"

#include <limits>
#include <utility>

#include "base/error.h"
#include "text/jinja/arena.h"

namespace stoker::jinja {

std::string_view Value::type_name() const {
  switch (type()) {
    case Type::kUndefined: return "undefined";
    case Type::kNone: return "None";
    case Type::kBool: return "bool";
    case Type::kInteger: return "int";
    case Type::kFloat: return "float";
    case Type::kString: return "str";
    case Type::kList: return list().kind == List::Kind::kTuple ? "tuple" : "list";
    case Type::kDict: return "dict";
    case Type::kNamespace: return "namespace";
    case Type::kLoop: return "loop";
    case Type::kFunction: break;
  }
  return "function";
}

bool Value::is_truthy() const {
  switch (type()) {
    case Type::kUndefined:
    case Type::kNone: return false;
    case Type::kBool:
    case Type::kInteger: return integer() != 0;
    case Type::kFloat: return number() != 0;
    case Type::kString: return text_size() > 0;
    case Type::kList: return list().size > 0 || list().kind == List::Kind::kGenerator;
    case Type::kDict: return !dict().entries().empty();
    default: return true;
  }
}

int64_t Value::integer() const {
  if (const auto* value = get_if<int64_t>()) return *value;
  if (const auto* value = get_if<bool>()) return *value ? 1 : 0;
  refuse("an integer");
}

double Value::number() const {
  if (const auto* value = get_if<double>()) return *value;
  if (const auto* huge = get_if<HugeInteger>()) return static_cast<double>(huge->value);
  if (!is_integral()) refuse("a number");
  return static_cast<double>(integer());
}

Text Value::text() const {
  if (const auto* text = get_if<Text>()) return *text;
  if (const auto* markup = get_if<Markup>()) return markup->text;
  if (!is_string()) refuse("a string");
  Rope& rope = **get_if<Rope*>();
  if (!rope.flat) rope.flat = Writer(*rope.arena).add_string(*this).finish();
  return *rope.flat;
}

size_t Value::text_size() const {
  const auto* rope = get_if<Rope*>();
  return rope ? (*rope)->size : text().size();
}

const List& Value::list() const {
  if (!is_list()) refuse("a list");
  return *get_if<List>();
}

const Dict& Value::dict() const {
  if (!is_dict()) refuse("a dict");
  return **get_if<const Dict*>();
}

void Value::refuse(std::string_view expected) const {
  const auto* undefined = get_if<Undefined>();
  if (undefined && !undefined->name.empty()) fail("'{}' is undefined", undefined->name);
  fail("expected {}, got {}", expected, type_name());
}

std::optional<Dict::Key> Dict::as_key(const Value& value) {
  if (value.is_string()) return value.text().bytes();
  if (value.is_number()) return value.number();
  if (value.is_none()) return std::monostate();
  return std::nullopt;
}

size_t Dict::position_of(const Key& key) const {
  if (!positions_.empty()) {
    const auto found = positions_.find(key);
    return found == positions_.end() ? entries_.size() : found->second;
  }
  size_t position = 0;
  while (position < entries_.size() && as_key(entries_[position].key) != key) ++position;
  return position;
}

const Value* Dict::find(const Value& key) const {
  const std::optional<Key> wanted = as_key(key);
  const size_t position = wanted ? position_of(*wanted) : entries_.size();
  return position < entries_.size() ? &entries_[position].value : nullptr;
}

Value Dict::get(const Value& key) const {
  const Value* value = find(key);
  return value ? *value : Value();
}

void Dict::set(const Value& key, const Value& value) {
  constexpr size_t kMostEntriesToScan = 12;
  const std::optional<Key> wanted = as_key(key);
  if (!wanted) key.refuse("a string or a number as a key");
  if (const size_t position = position_of(*wanted); position < entries_.size()) {
    entries_[position].value = value;
    return;
  }
  entries_.push_back({key, value});
  if (entries_.size() <= kMostEntriesToScan) return;
  for (size_t i = positions_.size(); i < entries_.size(); ++i)
    positions_.emplace(*as_key(entries_[i].key), i);
}

void Loop::set_condition(std::function<bool(const Value&)> condition) {
  condition_ = std::move(condition);
  unchecked_ = std::exchange(items_, {});
}

void Loop::finish() { *this = Loop({}); }

bool Loop::has(size_t position) {
  while (position >= items_.size() && !unchecked_.empty()) {
    const Value& item = unchecked_.front();
    unchecked_ = unchecked_.subspan(1);
    if (condition_(item)) accepted_.push_back(item);
    items_ = accepted_;
  }
  return position < items_.size();
}

size_t Loop::length() {
  has(std::numeric_limits<size_t>::max());
  return items_.size();
}

Value Loop::attribute(std::string_view name) {
  if (name == "first") return index == 0;
  if (name == "last") return !has(index + 1);
  if (name == "index0") return index;
  if (name == "index") return index + 1;
  if (name == "length") return length();
  if (name == "revindex") return length() - index;
  if (name == "revindex0") return length() - index - 1;
  if (name == "previtem" && index > 0) return at(index - 1);
  if (name == "nextitem" && has(index + 1)) return at(index + 1);
  return Undefined{name};
}

}  // namespace stoker::jinja
