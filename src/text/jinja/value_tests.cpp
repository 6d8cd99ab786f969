// What may follow `is`.

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace stoker::jinja {
namespace {

template <Value::Type... kTypes>
Value has_type(const Call& call) {
  return ((call.self.type() == kTypes) || ...);
}

template <char... kSpelling>
Value compares(const Call& call) {
  static const Operator kCompare = find_operator(std::string{kSpelling...});
  return kCompare(call.arena, call.self, call.get(0, "other"));
}

bool is_same(Arena& arena, const Value& left, const Value& right) {
  return left.type() == right.type() && equal(arena, left, right);
}

Value leaves_remainder(const Call& call, const Value& divisor, int remainder) {
  return equal(call.arena, modulo(call.arena, call.self, divisor), remainder);
}

Value is_sequence(const Call& call) {
  if (call.self.is_list()) return call.self.list().kind != List::Kind::kGenerator;
  return call.self.is_string() || call.self.is_dict() || call.self.is_undefined();
}

}  // namespace

const Builtins& value_tests() {
  using C = const Call&;
  using enum Value::Type;
  static const Builtins kTests = {
      {"defined", [](C call) -> Value { return !call.self.is_undefined(); }},
      {"undefined", has_type<kUndefined>},
      {"none", has_type<kNone>},
      {"boolean", has_type<kBool>},
      {"integer", has_type<kInteger>},
      {"float", has_type<kFloat>},
      {"number", has_type<kBool, kInteger, kFloat>},
      {"string", has_type<kString>},
      {"mapping", has_type<kDict>},
      {"iterable", has_type<kUndefined, kString, kList, kDict, kLoop>},
      {"callable", has_type<kUndefined, kFunction, kLoop>},
      {"sequence", is_sequence},
      {"true", [](C call) -> Value { return is_same(call.arena, call.self, true); }},
      {"false", [](C call) -> Value { return is_same(call.arena, call.self, false); }},
      {"sameas", [](C call) -> Value { return is_same(call.arena, call.self, call.get(0, "other")); }},
      {"odd", [](C call) { return leaves_remainder(call, 2, 1); }},
      {"even", [](C call) { return leaves_remainder(call, 2, 0); }},
      {"divisibleby", [](C call) { return leaves_remainder(call, call.get(0, "num"), 0); }},
      {"in", compares<'i', 'n'>},
      {"==", compares<'=', '='>},
      {"eq", compares<'=', '='>},
      {"equalto", compares<'=', '='>},
      {"!=", compares<'!', '='>},
      {"ne", compares<'!', '='>},
      {"<", compares<'<'>},
      {"lt", compares<'<'>},
      {"lessthan", compares<'<'>},
      {"<=", compares<'<', '='>},
      {"le", compares<'<', '='>},
      {">", compares<'>'>},
      {"gt", compares<'>'>},
      {"greaterthan", compares<'>'>},
      {">=", compares<'>', '='>},
      {"ge", compares<'>', '='>},
  };
  return kTests;
}

}  // namespace stoker::jinja
