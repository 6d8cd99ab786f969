#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/access.h"
#include "text/jinja/format.h"
#include "text/jinja/print.h"

namespace stoker::jinja {
namespace {

[[noreturn]] void refuse_operands(std::string_view verb, const Value& left, const Value& right) {
  for (const Value* operand : {&left, &right}) {
    if (operand->is_undefined()) operand->refuse("a value");
  }
  fail("cannot {} {} and {}", verb, left.type_name(), right.type_name());
}

bool both_integral(const Value& left, const Value& right) {
  return left.is_integral() && right.is_integral();
}
bool both_numbers(const Value& left, const Value& right) { return left.is_number() && right.is_number(); }
bool both_strings(const Value& left, const Value& right) { return left.is_string() && right.is_string(); }
bool alike_lists(const Value& left, const Value& right) {
  return left.is_list() && right.is_list() && left.list().kind == right.list().kind;
}

void check_overflow(bool overflowed) {
  if (overflowed) fail("an integer does not fit in 64 bits");
}

void check_divisor(const Value& divisor) {
  if (divisor.number() == 0) fail("division by zero");
}

bool equal_at_depth(Arena& arena, const Value& left, const Value& right, int depth) {
  check_data_depth(depth);
  arena.spend(1);
  const auto same = [&](const Value& a, const Value& b) { return equal_at_depth(arena, a, b, depth + 1); };
  if (both_strings(left, right))
    return left.text_size() == right.text_size() && order(arena, left, right) == 0;
  if (both_numbers(left, right)) return order(arena, left, right) == 0;
  if (alike_lists(left, right)) return std::ranges::equal(left.list().items(), right.list().items(), same);
  if (left.is_dict() && right.is_dict()) {
    return left.dict().entries().size() == right.dict().entries().size() &&
           std::ranges::all_of(left.dict().entries(), [&](const Dict::Entry& entry) {
             const Value* other = right.dict().find(entry.key);
             return other && same(entry.value, *other);
           });
  }
  return left.type() == right.type() && (left.is_none() || left.is_undefined());
}

std::partial_ordering order_lists(Arena& arena, const Value& left, const Value& right, int depth) {
  check_data_depth(depth);
  if (!alike_lists(left, right)) refuse_operands("compare", left, right);
  const std::span<const Value> a = left.list().items(), b = right.list().items();
  const auto [in_a, in_b] = std::ranges::mismatch(a, b, std::bind_front(equal, std::ref(arena)));
  if (in_a == a.end() || in_b == b.end()) return a.size() <=> b.size();
  return in_a->is_list() ? order_lists(arena, *in_a, *in_b, depth + 1) : order(arena, *in_a, *in_b);
}

Value repeat(Arena& arena, const Value& sequence, int64_t times) {
  if (sequence.is_string()) {
    Writer out(arena);
    for (int64_t i = 0; i < times; ++i) out.add(sequence.text());
    return out.finish();
  }
  const std::span<const Value> items = sequence.list().items();
  const size_t copies = items.empty() ? 0 : std::max<int64_t>(times, 0);
  arena.count_memory(copies, items.size_bytes());
  std::vector<Value> repeated;
  for (size_t i = 0; i < copies; ++i) repeated.insert(repeated.end(), items.begin(), items.end());
  return arena.make_list(std::move(repeated), sequence.list().kind);
}

Value multiply(Arena& arena, const Value& left, const Value& right) {
  if (both_integral(left, right)) {
    int64_t product = 0;
    check_overflow(__builtin_mul_overflow(left.integer(), right.integer(), &product));
    return product;
  }
  if (both_numbers(left, right)) return left.number() * right.number();
  return left.is_integral() ? repeat(arena, right, left.integer()) : repeat(arena, left, right.integer());
}

Value divide(Arena&, const Value& left, const Value& right) {
  check_divisor(right);
  return left.number() / right.number();
}

Value floor_divide(Arena& arena, const Value& left, const Value& right) {
  if (!both_numbers(left, right)) refuse_operands("divide", left, right);
  const Value multiple = subtract(arena, left, modulo(arena, left, right));
  if (!multiple.is_integral()) return std::round(multiple.number() / right.number());
  return right.integer() == -1 ? subtract(arena, 0, multiple) : Value(multiple.integer() / right.integer());
}

Value power(Arena& arena, const Value& base, const Value& exponent) {
  if (!both_integral(base, exponent) || exponent.integer() < 0) {
    if (exponent.number() < 0) check_divisor(base);
    return std::pow(base.number(), exponent.number());
  }
  Value result = 1;
  arena.spend(exponent.integer());
  for (int64_t i = 0; i < exponent.integer(); ++i) result = multiply(arena, result, base);
  return result;
}

Value concatenate(Arena& arena, const Value& left, const Value& right) {
  return arena.join_strings(to_string(arena, left), to_string(arena, right));
}

// Python's remainder takes the sign of the divisor.
template <typename Number>
Number with_sign_of(Number divisor, Number remainder) {
  if (remainder == 0) return divisor * Number{0};
  return (remainder < 0) == (divisor < 0) ? remainder : remainder + divisor;
}

}  // namespace

Operator find_operator(std::string_view spelling) {
  using V = const Value&;
  static const std::map<std::string_view, Operator> kOperators = {
      {"+", add},
      {"-", subtract},
      {"*", multiply},
      {"/", divide},
      {"//", floor_divide},
      {"%", modulo},
      {"**", power},
      {"~", concatenate},
      {"==", [](Arena& arena, V a, V b) -> Value { return equal(arena, a, b); }},
      {"!=", [](Arena& arena, V a, V b) -> Value { return !equal(arena, a, b); }},
      {"<", [](Arena& arena, V a, V b) -> Value { return order(arena, a, b) < 0; }},
      {"<=", [](Arena& arena, V a, V b) -> Value { return order(arena, a, b) <= 0; }},
      {">", [](Arena& arena, V a, V b) -> Value { return order(arena, a, b) > 0; }},
      {">=", [](Arena& arena, V a, V b) -> Value { return order(arena, a, b) >= 0; }},
      {"in", [](Arena& arena, V a, V b) -> Value { return contains(arena, b, a); }},
      {"not in", [](Arena& arena, V a, V b) -> Value { return !contains(arena, b, a); }},
  };
  const auto found = kOperators.find(spelling);
  return found == kOperators.end() ? nullptr : found->second;
}

bool equal(Arena& arena, const Value& left, const Value& right) {
  return equal_at_depth(arena, left, right, 0);
}

std::partial_ordering order(Arena& arena, const Value& left, const Value& right) {
  arena.spend(1);
  if (both_integral(left, right)) return left.integer() <=> right.integer();
  if (both_numbers(left, right)) return left.number() <=> right.number();
  if (both_strings(left, right)) {
    arena.spend_on_scan(std::min(left.text_size(), right.text_size()));
    return left.text().bytes() <=> right.text().bytes();
  }
  return order_lists(arena, left, right, 0);
}

bool contains(Arena& arena, const Value& container, const Value& item) {
  if (container.is_string()) {
    arena.spend_on_scan(container.text_size());
    return find_bytes(container.text().bytes(), item.text().bytes()) != std::string_view::npos;
  }
  if (container.is_dict()) return container.dict().find(item) != nullptr;
  return std::ranges::any_of(iterate(arena, container), std::bind_front(equal, std::ref(arena), item));
}

Value add(Arena& arena, const Value& left, const Value& right) {
  if (both_strings(left, right)) {
    if (!left.get_if<Markup>() && !right.get_if<Markup>()) return arena.join_strings(left, right);
    return Markup{arena.join_strings(escape_html(arena, left), escape_html(arena, right)).text()};
  }
  if (alike_lists(left, right)) return arena.join_lists(left.list(), right.list());
  if (!both_numbers(left, right)) refuse_operands("add", left, right);
  if (!both_integral(left, right)) return left.number() + right.number();
  int64_t sum = 0;
  check_overflow(__builtin_add_overflow(left.integer(), right.integer(), &sum));
  return sum;
}

Value subtract(Arena&, const Value& left, const Value& right) {
  if (!both_integral(left, right)) return left.number() - right.number();
  int64_t difference = 0;
  check_overflow(__builtin_sub_overflow(left.integer(), right.integer(), &difference));
  return difference;
}

Value modulo(Arena& arena, const Value& left, const Value& right) {
  if (left.is_string()) {
    const bool is_tuple = right.is_list() && right.list().kind == List::Kind::kTuple;
    return format_with_percents(arena, left.text(), is_tuple ? right.list().items() : std::span(&right, 1));
  }
  check_divisor(right);
  if (!both_integral(left, right))
    return with_sign_of(right.number(), std::fmod(left.number(), right.number()));
  return right.integer() == -1 ? 0 : with_sign_of(right.integer(), left.integer() % right.integer());
}

}  // namespace stoker::jinja
