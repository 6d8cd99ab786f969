#include "text/jinja/interpreter.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"
#include "text/jinja/scope.h"

namespace stoker::jinja {
namespace {

class Interpreter {
 public:
  Interpreter(Arena& arena, const Dict& variables) : arena_(arena), variables_(variables) {}

  MarkedText render(const Block& program) {
    Scope scope(nullptr);
    Writer out(arena_);
    try {
      run(program, scope, out);
    } catch (const Error& error) {
      fail("line {}: {}", line_, error.what());
    }
    return out.release();
  }

 private:
  enum class Flow { kNext, kBreak, kContinue };

  // Every level of the interpreter's recursion is a step and counts against the depth limit.
  template <typename Work>
  auto one_level_down(Work work) {
    arena_.spend(1);
    if (++depth_ > kMaxCallDepth) fail("recursion passes the limit of {} levels", kMaxCallDepth);
    const auto result = work();
    --depth_;
    return result;
  }

  Flow run(const Block& block, Scope& scope, Writer& out) {
    for (const Statement& statement : block) {
      line_ = statement.line;
      const Flow flow = one_level_down([&] { return run(statement, scope, out); });
      if (flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow run(const Statement& statement, Scope& scope, Writer& out) {
    switch (statement.kind) {
      using enum Statement::Kind;
      case kPrint: print(out, evaluate(statement.value, scope)); break;
      case kIf:
        return run(evaluate(statement.value, scope).is_truthy() ? statement.body : statement.otherwise, scope,
                   out);
      case kFor: return run_loop(statement, scope, out);
      case kSet: assign(statement.target, evaluate(statement.value, scope), scope); break;
      case kCapture: {
        Scope inner(&scope);
        scope.set(kCaptured, capture(statement.body, inner));
        return run(statement.otherwise, scope, out);
      }
      case kMacro: {
        Function& macro = arena_.keep(Function{.macro = &statement});
        scope.enclose(macro);
        scope.set(statement.target.text, &std::as_const(macro));
        break;
      }
      case kBreak: return Flow::kBreak;
      case kContinue: return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Text capture(const Block& block, Scope& scope) {
    Writer out(arena_);
    run(block, scope, out);
    return out.finish();
  }

  Flow run_loop(const Statement& statement, Scope& scope, Writer& out) {
    Loop& loop = arena_.keep(Loop(iterate(arena_, evaluate(statement.value, scope))));
    if (statement.condition) {
      loop.set_condition([&](const Value& item) {
        Scope trial(&scope);
        assign(statement.target, item, trial);
        arena_.count_memory(sizeof(Value));
        return evaluate(*statement.condition, trial).is_truthy();
      });
    }
    Scope pass(&scope);
    for (; loop.has(loop.index); ++loop.index) {
      pass.clear();
      assign(statement.target, loop.at(loop.index), pass);
      pass.set("loop", &loop);
      if (run(statement.body, pass, out) == Flow::kBreak) break;
    }
    const bool was_empty = !loop.has(0);
    loop.finish();
    return was_empty ? run(statement.otherwise, pass, out) : Flow::kNext;
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    arena_.spend(1);
    if (target.kind == Expression::Kind::kVariable) return scope.set(target.text, value);
    if (target.kind == Expression::Kind::kAttribute) {
      const Value object = evaluate(target.operands[0], scope);
      if (!object.get_if<Namespace*>()) object.refuse("a namespace");
      return (*object.get_if<Namespace*>())->fields.set(Text(target.text), value);
    }
    const std::span<const Value> parts = iterate(arena_, value);
    if (parts.size() != target.operands.size()) {
      fail("cannot unpack {} values into {} names", parts.size(), target.operands.size());
    }
    for (size_t i = 0; i < parts.size(); ++i) assign(target.operands[i], parts[i], scope);
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    return one_level_down([&] { return compute(expression, scope); });
  }

  std::vector<Value> evaluate_all(std::span<const Expression> expressions, const Scope& scope) {
    std::vector<Value> values;
    values.reserve(expressions.size());
    for (const Expression& expression : expressions) values.push_back(evaluate(expression, scope));
    return values;
  }

  Value compute(const Expression& node, const Scope& scope) {
    const auto operand = [&](size_t index) { return evaluate(node.operands[index], scope); };
    switch (node.kind) {
      using enum Expression::Kind;
      case kConstant: return node.constant;
      case kString: return Text(node.text);
      case kVariable: return look_up(node.text, scope);
      case kList: return arena_.make_list(evaluate_all(node.operands, scope));
      case kTuple: return arena_.make_list(evaluate_all(node.operands, scope), List::Kind::kTuple);
      case kDict: return arena_.make_dict(evaluate_all(node.operands, scope));
      case kAttribute: return get_attribute(arena_, operand(0), node.text);
      case kSlice: {
        const std::vector<Value> parts = evaluate_all(node.operands, scope);
        return get_slice(arena_, parts[0], parts[1], parts[2], parts[3]);
      }
      case kCall:
      case kBuiltin: return invoke(node, operand(0), scope);
      case kItem:
      case kOperator: {
        const Value left = operand(0);
        return (node.kind == kItem ? get_item : node.apply)(arena_, left, operand(1));
      }
      case kNot: return !operand(0).is_truthy();
      case kAnd:
      case kOr: {
        const Value left = operand(0);
        return left.is_truthy() == (node.kind == kOr) ? left : operand(1);
      }
      case kConditional: break;
    }
    return operand(operand(0).is_truthy() ? 1 : 2);
  }

  Value look_up(std::string_view name, const Scope& scope) {
    if (const Value* value = scope.find(name)) return *value;
    if (const Value* value = variables_.find(name)) return *value;
    if (const Builtin global = find_global(name)) return &std::as_const(arena_.keep(Function{global}));
    return Undefined{name};
  }

  Value invoke(const Expression& node, const Value& subject, const Scope& scope) {
    if (node.operands.size() - 1 > kMaxArguments)
      fail("a call passes the limit of {} arguments", kMaxArguments);
    const std::vector<Value> arguments = evaluate_all(std::span(node.operands).subspan(1), scope);
    Call call{arena_, subject, arguments, node.keywords};
    if (node.kind == Expression::Kind::kBuiltin) {
      if (!node.builtin) fail("{} is not supported", node.text);
      return node.builtin(call);
    }
    if (!subject.get_if<const Function*>()) subject.refuse("a function");
    const Function& function = **subject.get_if<const Function*>();
    call.self = function.self;
    return function.macro ? call_macro(function, call) : function.builtin(call);
  }

  Value call_macro(const Function& function, const Call& call) {
    const Statement& macro = *function.macro;
    if (!function.closure)
      fail("the macro '{}' is used outside the block that defines it", macro.target.text);
    Scope scope(function.closure);
    size_t used = 0;
    for (size_t i = 0; i < macro.parameters.size(); ++i) {
      arena_.spend(1);
      const auto& [name, fallback] = macro.parameters[i];
      const Value* given = i < call.positional().size() ? &call.arguments[i] : call.find_keyword(name);
      if (given) ++used;
      scope.set(name, given ? *given : fallback ? evaluate(*fallback, scope) : Undefined{name});
    }
    if (used < call.arguments.size())
      fail("the macro '{}' gets arguments that it does not take", macro.target.text);
    const int calling_line = line_;
    const Text text = capture(macro.body, scope);
    line_ = calling_line;
    return text;
  }

  Arena& arena_;
  const Dict& variables_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

MarkedText render(Arena& arena, const Block& program, const Dict& variables) {
  return Interpreter(arena, variables).render(program);
}

}  // namespace stoker::jinja
