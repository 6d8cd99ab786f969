#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/jinja/operators.h"

namespace stoker::jinja {

struct Expression {
  enum class Kind {
    kConstant,     // `constant`
    kString,       // `text`
    kVariable,     // `text`
    kList,         // items
    kTuple,        // items
    kDict,         // key, value, key, value, ...
    kAttribute,    // object; `text`
    kItem,         // object, key
    kSlice,        // object, start, stop, step
    kCall,         // function, arguments
    kBuiltin,      // A filter or test: subject, arguments; `builtin`, which is null if `text` is unknown
    kOperator,     // left, right; `apply`
    kNot,          // operand
    kAnd,          // left, right
    kOr,           // left, right
    kConditional,  // condition, value if true, value if false
  };

  Kind kind = Kind::kConstant;
  std::vector<Expression> operands;
  std::string text;
  std::vector<std::string> keywords;  // The names of the last operands of a call.
  Value constant;
  Builtin builtin = nullptr;
  Operator apply = nullptr;
  int height = 1;  // Of this subtree; bounded, so that walking and destroying it cannot overflow the stack.
};

using Block = std::vector<Statement>;

struct Statement {
  enum class Kind {
    kPrint,    // `value`
    kIf,       // `value`, `body`, `otherwise`
    kFor,      // `target` in `value` if `condition`; `body`, `otherwise`
    kSet,      // `target` = `value`
    kCapture,  // Renders `body` as the variable kCaptured, then runs `otherwise`, which uses it.
    kMacro,    // `target`, `parameters`, `body`
    kBreak,
    kContinue,
  };

  struct Parameter {
    std::string name;
    std::optional<Expression> fallback;
  };

  Kind kind;
  int line;
  Expression target;
  Expression value;
  std::optional<Expression> condition;
  std::vector<Parameter> parameters;
  Block body;
  Block otherwise;
};

// No template can spell this name.
constexpr const char* kCaptured = "<captured>";

}  // namespace stoker::jinja
