#include "text/jinja/parser.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "text/jinja/expression_parser.h"

namespace stoker::jinja {
namespace {

bool is_variable(const Expression& expression) { return expression.kind == Expression::Kind::kVariable; }

bool is_assignable(const Expression& target) {
  if (target.kind == Expression::Kind::kTuple) return std::ranges::all_of(target.operands, is_assignable);
  return is_variable(target.kind == Expression::Kind::kAttribute ? target.operands[0] : target);
}

class StatementParser : ExpressionParser {
 public:
  explicit StatementParser(std::vector<Token> tokens) : ExpressionParser(std::move(tokens)) {}

  // Reads statements up to the first of the tags `endings`, whose name is then the next token.
  // With no endings, reads to the end of the template.
  Block parse_block(const std::vector<std::string_view>& endings) {
    const int first_line = peek().line;
    descend();
    Block block;
    while (peek().kind != Token::Kind::kEnd) {
      if (peek().kind != Token::Kind::kTagBegin) {
        block.push_back(parse_print());
        continue;
      }
      expect(Token::Kind::kTagBegin, "a tag");
      if (std::ranges::any_of(endings, [&](std::string_view name) { return sees(name); })) break;
      block.push_back(parse_tag());
      close_tag();
    }
    if (!endings.empty() && peek().kind == Token::Kind::kEnd) {
      fail("line {}: the block that begins here has no '{}'", first_line, endings.back());
    }
    ascend();
    return block;
  }

 private:
  Statement begin(Statement::Kind kind) const { return {.kind = kind, .line = peek().line}; }
  void close_tag() { expect(Token::Kind::kClose, "the end of the tag"); }
  Expression parse_values() { return parse_tuple(&StatementParser::parse_expression); }

  // The rest of an opening tag and the block after it.
  Block parse_body(const std::vector<std::string_view>& endings) {
    take(":");
    close_tag();
    return parse_block(endings);
  }

  // A body that renders into a string of its own, so that `break` cannot leave it.
  Block parse_enclosed_body(std::string_view ending) {
    const int outer_loops = std::exchange(open_loops_, 0);
    Block body = parse_body({ending});
    open_loops_ = outer_loops;
    expect(ending);
    return body;
  }

  Statement parse_print() {
    Statement print = begin(Statement::Kind::kPrint);
    if (peek().kind == Token::Kind::kData) {
      print.value = {.kind = Expression::Kind::kString, .text = expect(Token::Kind::kData, "text")};
      return print;
    }
    expect(Token::Kind::kPrintBegin, "'{{'");
    print.value = parse_values();
    close_tag();
    return print;
  }

  Statement parse_tag() {
    if (take("if")) return parse_if();
    if (take("for")) return parse_for();
    if (take("set")) return parse_set();
    if (take("macro")) return parse_macro();
    if (take("filter")) return parse_capture(begin(Statement::Kind::kPrint), "endfilter", true);
    if (take("generation")) return parse_capture(begin(Statement::Kind::kPrint), "endgeneration", false);
    if (open_loops_ > 0 && take("break")) return begin(Statement::Kind::kBreak);
    if (open_loops_ > 0 && take("continue")) return begin(Statement::Kind::kContinue);
    refuse(fmt::format("the tag '{}' is not supported here", peek().text));
  }

  Statement parse_if() {
    Statement branch = begin(Statement::Kind::kIf);
    descend();
    ++open_conditions_;
    branch.value = parse_values();
    branch.body = parse_body({"elif", "else", "endif"});
    if (take("elif")) {
      branch.otherwise.push_back(parse_if());
    } else {
      if (take("else")) branch.otherwise = parse_body({"endif"});
      expect("endif");
    }
    --open_conditions_;
    ascend();
    return branch;
  }

  Expression parse_target() {
    Expression target = parse_tuple(&StatementParser::parse_postfixed);
    if (!is_assignable(target)) refuse("only variables and the fields of a namespace can be assigned");
    return target;
  }

  Statement parse_for() {
    Statement loop = begin(Statement::Kind::kFor);
    loop.target = parse_target();
    expect("in");
    loop.value = parse_tuple(&StatementParser::parse_or);
    if (take("if")) loop.condition = parse_expression();
    if (sees("recursive")) refuse("'recursive' loops are not supported");
    ++open_loops_;
    loop.body = parse_body({"else", "endfor"});
    --open_loops_;
    if (take("else")) loop.otherwise = parse_body({"endfor"});
    expect("endfor");
    return loop;
  }

  Statement parse_set() {
    Statement set = begin(Statement::Kind::kSet);
    set.target = parse_target();
    if (!take("=")) return parse_capture(std::move(set), "endset", take("|"));
    set.value = parse_values();
    return set;
  }

  // Hands the text of a block, through the filters in its opening tag, to `use` as its value.
  Statement parse_capture(Statement use, std::string_view ending, bool has_filter) {
    Statement capture = begin(Statement::Kind::kCapture);
    use.value = {.kind = Expression::Kind::kVariable, .text = kCaptured};
    for (; has_filter; has_filter = take("|")) use.value = parse_filter(std::move(use.value));
    capture.body = parse_enclosed_body(ending);
    capture.otherwise.push_back(std::move(use));
    return capture;
  }

  Statement parse_macro() {
    Statement macro = begin(Statement::Kind::kMacro);
    macro.target = {.kind = Expression::Kind::kVariable, .text = expect(Token::Kind::kName, "a name")};
    expect("(");
    while (!take(")")) {
      macro.parameters.push_back({.name = expect(Token::Kind::kName, "the name of a parameter")});
      if (take("=")) macro.parameters.back().fallback = parse_expression();
      if (!sees(")")) expect(",");
    }
    macro.body = parse_enclosed_body("endmacro");
    return macro;
  }

  int open_loops_ = 0;
};

}  // namespace

Block parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    fail("size {} is past the limit of {}", format_size(source.size()), format_size(kMaxSourceBytes));
  }
  return StatementParser(tokenize(source)).parse_block({});
}

}  // namespace stoker::jinja
