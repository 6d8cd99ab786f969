#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "text/grammar/program.h"

namespace stoker::grammar {

// Runs a program as a deterministic automaton that is built as far as it is used.
//
// A state is the set of parser stacks that a text can lead to. Stacks with the same top share it, and what
// lies below is a state again, so alternatives that stay open through many levels of nesting do not multiply.
// Equal sets have the same number.
class Recognizer {
 public:
  using State = uint32_t;
  static constexpr State kDead = 0;  // From every other state some text leads to a complete one.

  explicit Recognizer(const Program& program);  // Borrows it.

  State start() { return push({.part = program_->root}, kFinished); }

  // Throws Error if the grammar is too ambiguous to follow.
  State next(State state, Symbol symbol) {
    const State known = transitions_[state * classes_ + program_->class_of[symbol]];
    return known != kUnknown ? known : first_next(state, symbol);
  }

  bool is_complete(State state) const { return states_[state].complete; }
  size_t state_count() const { return states_.size(); }

  // Returns the new number of `state`. All other numbers lose their meaning.
  State forget_all_but(State state);

 private:
  static constexpr State kFinished = 1;  // The empty stack alone.
  static constexpr State kUnknown = UINT32_MAX;

  // What is left to match of one part.
  struct Frame {
    Part part{};
    uint32_t position = 0;  // In a text or a sequence; or an automaton's state.
    uint32_t count = 0;     // Of repetitions or steps, as far as it matters.

    auto operator<=>(const Frame&) const = default;
  };

  struct Top {
    Frame frame;
    State below;

    auto operator<=>(const Top&) const = default;
  };

  struct Stacks {
    std::vector<Top> tops;  // Ordered, with no frame twice.
    bool has_empty = false;

    auto operator<=>(const Stacks&) const = default;
  };

  struct StateInfo {
    const Stacks* stacks;
    bool complete;
  };

  class Descent;

  State first_next(State state, Symbol symbol);
  State derive(State state, Symbol symbol);
  void feed(Frame frame, State below, Symbol symbol, std::vector<State>& out);
  void feed_sequence(Frame frame, State below, Symbol symbol, std::vector<State>& out);
  void feed_automaton(Frame frame, State below, Symbol symbol, std::vector<State>& out);
  bool can_start(Part part, Symbol symbol) const { return (*program_)[part].first[symbol]; }
  bool can_end(Frame frame) const;
  State push(Frame frame, State below);
  State unite(std::vector<State> states);
  State number(Stacks stacks);

  const Program* program_;
  size_t classes_;
  std::map<Stacks, State> numbers_;
  std::map<std::vector<State>, State> unions_;
  std::vector<StateInfo> states_;   // What lies below a state has a lower number.
  std::vector<State> transitions_;  // [state, symbol class]
  int depth_ = 0;
  int64_t work_ = 0;
};

}  // namespace stoker::grammar
