#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "text/jinja/builtins.h"

namespace stoker::jinja {

using Kind = Expression::Kind;

bool ExpressionParser::sees(std::string_view word_or_symbol, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) &&
         token.text == word_or_symbol;
}

bool ExpressionParser::take(std::string_view word_or_symbol) {
  if (!sees(word_or_symbol)) return false;
  ++next_;
  return true;
}

void ExpressionParser::expect(std::string_view word_or_symbol) {
  if (!take(word_or_symbol)) refuse(fmt::format("expected '{}', got '{}'", word_or_symbol, peek().text));
}

std::string ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) refuse(fmt::format("expected {}, got '{}'", description, peek().text));
  return tokens_[next_++].text;
}

void ExpressionParser::refuse(std::string_view problem) const { fail("line {}: {}", peek().line, problem); }

void ExpressionParser::descend() {
  if (++depth_ > kMaxSyntaxDepth) refuse(fmt::format("nesting passes the limit of {}", kMaxSyntaxDepth));
}

void ExpressionParser::adopt(Expression& parent, Expression child) const {
  parent.height = std::max(parent.height, child.height + 1);
  if (parent.height > kMaxSyntaxDepth) refuse(fmt::format("nesting passes the limit of {}", kMaxSyntaxDepth));
  parent.operands.push_back(std::move(child));
}

template <typename... Operands>
Expression ExpressionParser::make(Kind kind, Operands&&... operands) const {
  Expression made{.kind = kind};
  (adopt(made, std::forward<Operands>(operands)), ...);
  return made;
}

Expression ExpressionParser::make_operator(std::string_view spelling, Expression left,
                                           Expression right) const {
  Expression made = make(Kind::kOperator, std::move(left), std::move(right));
  made.apply = find_operator(spelling);
  return made;
}

Expression ExpressionParser::parse_tuple(Expression (ExpressionParser::*item)()) {
  Expression first = (this->*item)();
  if (!sees(",")) return first;
  Expression tuple = make(Kind::kTuple, std::move(first));
  while (take(",") && peek().kind != Token::Kind::kClose && !sees(")")) adopt(tuple, (this->*item)());
  return tuple;
}

Expression ExpressionParser::parse_expression() {
  descend();
  Expression value = parse_or();
  while (take("if")) {
    Expression condition = parse_or();
    Expression otherwise = take("else") ? parse_expression() : Expression();
    value = make(Kind::kConditional, std::move(condition), std::move(value), std::move(otherwise));
  }
  ascend();
  return value;
}

Expression ExpressionParser::parse_or() {
  Expression left = parse_and();
  while (take("or")) left = make(Kind::kOr, std::move(left), parse_and());
  return left;
}

Expression ExpressionParser::parse_and() {
  Expression left = parse_not();
  while (take("and")) left = make(Kind::kAnd, std::move(left), parse_not());
  return left;
}

Expression ExpressionParser::parse_not() {
  int negations = 0;
  while (take("not")) ++negations;
  Expression operand = parse_comparison();
  for (; negations > 0; --negations) operand = make(Kind::kNot, std::move(operand));
  return operand;
}

Expression ExpressionParser::parse_comparison() {
  const auto take_comparison = [&]() -> std::string_view {
    for (const std::string_view spelling : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
      if (take(spelling)) return spelling;
    }
    return sees("in", 1) && take("not") && take("in") ? "not in" : "";
  };
  Expression first = parse_arithmetic(0);
  std::string_view spelling = take_comparison();
  if (spelling.empty()) return first;
  Expression chain = make_operator(spelling, std::move(first), parse_arithmetic(0));
  // `a < b < c` becomes `a < b and b < c`. Only a simple `b` is copied, or nested chains would double in
  // size.
  while (!(spelling = take_comparison()).empty()) {
    const Expression& middle = (chain.kind == Kind::kAnd ? chain.operands[1] : chain).operands[1];
    if (middle.height > 4) refuse("a chain of comparisons this deep is not supported");
    Expression link = make_operator(spelling, middle, parse_arithmetic(0));
    chain = make(Kind::kAnd, std::move(chain), std::move(link));
  }
  return chain;
}

Expression ExpressionParser::parse_arithmetic(size_t level) {
  static const std::array<std::vector<std::string_view>, 4> kLevels = {
      {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
  if (level == kLevels.size()) return parse_filtered();
  Expression left = parse_arithmetic(level + 1);
  while (true) {
    const auto spelling =
        std::ranges::find_if(kLevels[level], [&](std::string_view text) { return take(text); });
    if (spelling == kLevels[level].end()) return left;
    left = make_operator(*spelling, std::move(left), parse_arithmetic(level + 1));
  }
}

Expression ExpressionParser::parse_filtered() {
  Expression subject = parse_signed();
  while (sees("|") || sees("is")) {
    subject = take("|") ? parse_filter(std::move(subject)) : parse_test(std::move(subject));
  }
  return subject;
}

Expression ExpressionParser::parse_signed() {
  const bool negates = take("-");
  if (!negates && !take("+")) return parse_postfixed();
  descend();
  Expression result = make_operator(negates ? "-" : "+", {.constant = 0}, parse_signed());
  ascend();
  return result;
}

Expression ExpressionParser::begin_builtin(Expression subject, std::string_view what,
                                           Builtin (*find)(std::string_view)) {
  Expression call = make(Kind::kBuiltin, std::move(subject));
  const std::string name = expect(Token::Kind::kName, "a name");
  call.builtin = find(name);
  call.text = fmt::format("the {} '{}'", what, name);
  if (!call.builtin && open_conditions_ == 0) refuse(call.text + " is not supported");
  return call;
}

Expression ExpressionParser::parse_filter(Expression subject) {
  Expression call = begin_builtin(std::move(subject), "filter", find_filter);
  if (take("(")) parse_arguments(call);
  return call;
}

Expression ExpressionParser::parse_test(Expression subject) {
  expect("is");
  const bool negates = take("not");
  Expression call = begin_builtin(std::move(subject), "test", find_test);
  const bool is_symbol = peek().kind == Token::Kind::kSymbol || peek().kind == Token::Kind::kClose;
  if (take("(")) {
    parse_arguments(call);
  } else if (is_symbol ? sees("[") || sees("{") : !sees("else") && !sees("or") && !sees("and")) {
    adopt(call, parse_postfixed());  // `x is divisibleby 3`
  }
  if (negates) return make(Kind::kNot, std::move(call));
  return call;
}

void ExpressionParser::parse_arguments(Expression& call) {
  while (!take(")")) {
    if (sees("*") || sees("**")) refuse(fmt::format("unpacking with '{}' is not supported", peek().text));
    if (sees("=", 1) || !call.keywords.empty()) {
      call.keywords.push_back(expect(Token::Kind::kName, "the name of an argument"));
      expect("=");
    }
    adopt(call, parse_expression());
    if (!sees(")")) expect(",");
  }
}

Expression ExpressionParser::parse_postfixed() {
  Expression object = parse_primary();
  while (true) {
    if (take("[")) {
      object = parse_subscript(std::move(object));
    } else if (take("(")) {
      object = make(Kind::kCall, std::move(object));
      parse_arguments(object);
    } else if (!take(".")) {
      return object;
    } else if (peek().kind == Token::Kind::kInteger) {
      object = make(Kind::kItem, std::move(object), parse_number());
    } else {
      object = make(Kind::kAttribute, std::move(object));
      object.text = expect(Token::Kind::kName, "a name after '.'");
    }
  }
}

Expression ExpressionParser::parse_subscript(Expression object) {
  const auto bound = [&] {
    return sees(":") || sees("]") ? Expression{.constant = None()} : parse_expression();
  };
  Expression subscript = make(Kind::kItem, std::move(object), bound());
  if (take(":")) {
    subscript.kind = Kind::kSlice;
    adopt(subscript, bound());
    adopt(subscript, take(":") ? bound() : Expression{.constant = None()});
  }
  expect("]");
  return subscript;
}

Expression ExpressionParser::parse_primary() {
  if (peek().kind == Token::Kind::kInteger || peek().kind == Token::Kind::kFloat) return parse_number();
  if (peek().kind == Token::Kind::kString) {
    Expression string{.kind = Kind::kString};
    while (peek().kind == Token::Kind::kString) string.text += tokens_[next_++].text;
    return string;
  }
  if (take("true") || take("True")) return {.constant = true};
  if (take("false") || take("False")) return {.constant = false};
  if (take("none") || take("None")) return {.constant = None()};
  if (take("[")) return parse_collection(Kind::kList, "]");
  if (take("{")) return parse_collection(Kind::kDict, "}");
  if (!take("(")) return {.kind = Kind::kVariable, .text = expect(Token::Kind::kName, "a value")};
  Expression inner = sees(")") ? make(Kind::kTuple) : parse_tuple(&ExpressionParser::parse_expression);
  expect(")");
  return inner;
}

Expression ExpressionParser::parse_number() {
  const auto read = [&](auto number) -> Expression {
    const std::string_view digits = peek().text;
    if (std::from_chars(digits.begin(), digits.end(), number).ec != std::errc()) {
      refuse(fmt::format("the number {} is out of range", digits));
    }
    ++next_;
    return {.constant = number};
  };
  return peek().kind == Token::Kind::kInteger ? read(int64_t{0}) : read(0.0);
}

Expression ExpressionParser::parse_collection(Kind kind, std::string_view closing) {
  Expression collection = make(kind);
  while (!take(closing)) {
    adopt(collection, parse_expression());
    if (kind == Kind::kDict) {
      expect(":");
      adopt(collection, parse_expression());
    }
    if (!sees(closing)) expect(",");
  }
  return collection;
}

}  // namespace stoker::jinja
