#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace stoker::jinja {

// The variables of the template, of one pass of a loop, or of one call of a macro.
class Scope {
 public:
  explicit Scope(const Scope* parent) : parent_(parent) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    for (Function* macro : macros_) macro->closure = nullptr;
  }

  const Value* find(std::string_view name) const {
    for (const auto& [known, value] : variables_) {
      if (known == name) return &value;
    }
    return parent_ ? parent_->find(name) : nullptr;
  }

  void set(std::string_view name, const Value& value) {
    for (auto& [known, old_value] : variables_) {
      if (known != name) continue;
      old_value = value;
      return;
    }
    variables_.emplace_back(name, value);
  }

  // Lets `macro` see this scope for as long as it lasts.
  void enclose(Function& macro) {
    macro.closure = this;
    macros_.push_back(&macro);
  }

  void clear() { variables_.clear(); }

 private:
  const Scope* parent_;
  std::vector<std::pair<std::string_view, Value>> variables_;
  std::vector<Function*> macros_;
};

}  // namespace stoker::jinja
