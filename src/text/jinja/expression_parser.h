#pragma once

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace stoker::jinja {

// Recursive descent over a template's tokens, with Jinja's precedence. Throws Error with the line.
class ExpressionParser {
 protected:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }
  bool sees(std::string_view word_or_symbol, size_t ahead = 0) const;
  bool take(std::string_view word_or_symbol);
  void expect(std::string_view word_or_symbol);
  std::string expect(Token::Kind kind, std::string_view description);
  [[noreturn]] void refuse(std::string_view problem) const;

  Expression parse_expression();
  Expression parse_or();
  Expression parse_postfixed();
  Expression parse_filter(Expression subject);

  // One `item`, or several with commas as a tuple.
  Expression parse_tuple(Expression (ExpressionParser::*item)());

  // Counts the parser's own recursion.
  void descend();
  void ascend() { --depth_; }

  // Jinja lets an unknown filter pass inside an `if`, and templates for other engines rely on that.
  int open_conditions_ = 0;

 private:
  Expression parse_and();
  Expression parse_not();
  Expression parse_comparison();
  Expression parse_arithmetic(size_t level);
  Expression parse_signed();
  Expression parse_filtered();
  Expression parse_test(Expression subject);
  Expression parse_subscript(Expression object);
  Expression parse_primary();
  Expression parse_number();
  Expression parse_collection(Expression::Kind kind, std::string_view closing);
  void parse_arguments(Expression& call);

  Expression begin_builtin(Expression subject, std::string_view what, Builtin (*find)(std::string_view));
  Expression make_operator(std::string_view spelling, Expression left, Expression right) const;
  template <typename... Operands>
  Expression make(Expression::Kind kind, Operands&&... operands) const;
  void adopt(Expression& parent, Expression child) const;

  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace stoker::jinja
