#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "text/jinja/text.h"

namespace stoker::jinja {

class Arena;
class Dict;
class Loop;
class Scope;
class Value;
struct Call;
struct Function;
struct Namespace;
struct Rope;
struct Statement;

struct Undefined {
  std::string_view name;  // What was looked up, for the error if it is used.
};

struct None {};

// A JSON integer beyond int64_t. It prints exactly and computes as a float.
struct HugeInteger {
  uint64_t value;
};

// The result of `|safe`, which HTML-escapes whatever is added to it.
struct Markup {
  Text text;
};

// A run of items in one of the arena's vectors.
struct List {
  enum class Kind : uint8_t { kList, kTuple, kGenerator };

  std::vector<Value>* store = nullptr;
  uint32_t begin = 0;
  uint32_t size = 0;
  Kind kind = Kind::kList;

  std::span<const Value> items() const;
};

// A Python value. Owns nothing: it points into the template, the request or the arena of one rendering.
class Value {
 public:
  enum class Type {
    kUndefined,
    kNone,
    kBool,
    kInteger,
    kFloat,
    kString,
    kList,
    kDict,
    kNamespace,
    kLoop,
    kFunction
  };
  using Data = std::variant<Undefined, None, bool, int64_t, double, HugeInteger, Text, Rope*, Markup, List,
                            const Dict*, Namespace*, Loop*, const Function*>;

  Value() = default;
  Value(size_t count) : data_(static_cast<int64_t>(count)) {}
  template <typename T>
    requires std::is_constructible_v<Data, T>
  Value(T data) : data_(data) {}

  Type type() const;
  std::string_view type_name() const;  // Python's.

  template <typename T>
  const T* get_if() const {
    return std::get_if<T>(&data_);
  }

  bool is_undefined() const { return type() == Type::kUndefined; }
  bool is_none() const { return type() == Type::kNone; }
  bool is_string() const { return type() == Type::kString; }
  bool is_list() const { return type() == Type::kList; }
  bool is_dict() const { return type() == Type::kDict; }
  bool is_integral() const { return type() == Type::kBool || type() == Type::kInteger; }
  bool is_number() const { return is_integral() || type() == Type::kFloat; }
  bool is_truthy() const;

  // These throw Error for a value of another type.
  int64_t integer() const;
  double number() const;
  Text text() const;
  size_t text_size() const;  // Leaves a rope unflattened.
  const List& list() const;
  const Dict& dict() const;
  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  Data data_;
};

inline Value::Type Value::type() const {
  using enum Type;
  static constexpr Type kByIndex[] = {kUndefined, kNone,   kBool, kInteger, kFloat,     kFloat, kString,
                                      kString,    kString, kList, kDict,    kNamespace, kLoop,  kFunction};
  return kByIndex[data_.index()];
}

inline std::span<const Value> List::items() const { return std::span(*store).subspan(begin, size); }

// Two strings joined without copying, so that building a prompt by `ns.text = ns.text + part` is linear.
struct Rope {
  Value left;
  Value right;
  size_t size;
  Arena* arena;
  std::optional<Text> flat;  // Made when the bytes are first inspected.
};

// Keeps keys in the order in which they came.
class Dict {
 public:
  struct Entry {
    Value key;
    Value value;
  };

  std::span<const Entry> entries() const { return entries_; }
  const Value* find(const Value& key) const;  // Null if absent.
  Value get(const Value& key) const;          // Undefined if absent.
  void set(const Value& key, const Value& value);

 private:
  using Key = std::variant<std::monostate, double, std::string_view>;
  static std::optional<Key> as_key(const Value& value);
  size_t position_of(const Key& key) const;

  std::vector<Entry> entries_;
  std::map<Key, size_t> positions_;  // Empty while a scan of the entries is faster.
};

struct Namespace {
  Dict fields;
};

// The state of a `for`, which its body sees as `loop`.
class Loop {
 public:
  explicit Loop(std::span<const Value> items) : items_(items) {}

  // The loop's `if`. As in Jinja it runs as late as possible, since the body may change what it reads.
  void set_condition(std::function<bool(const Value&)> condition);
  void finish();  // Drops the condition, which refers to the interpreter's stack.

  bool has(size_t position);
  Value at(size_t position) { return has(position) ? items_[position] : Value(); }
  size_t length();
  Value attribute(std::string_view name);

  size_t index = 0;

 private:
  std::span<const Value> items_;
  std::span<const Value> unchecked_;
  std::vector<Value> accepted_;
  std::function<bool(const Value&)> condition_;
};

using Builtin = Value (*)(const Call&);

// A global function, a method with its receiver, or a macro.
struct Function {
  Builtin builtin = nullptr;
  Value self;
  const Statement* macro = nullptr;
  const Scope* closure = nullptr;  // Null once the scope that defined the macro has ended.
};

}  // namespace stoker::jinja
