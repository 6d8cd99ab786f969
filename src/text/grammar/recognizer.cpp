#include "text/grammar/recognizer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace stoker::grammar {
namespace {

constexpr int kMaxDescent = 8000;  // Calls; an object's optional keys take one each.
constexpr int64_t kMaxWorkPerSymbol = 1'000'000;
constexpr size_t kMaxRecognizerStates = 250'000;

[[noreturn]] void fail_as_ambiguous() {
  fail("the grammar is too ambiguous to follow; give the schema's alternatives different first keys");
}

}  // namespace

// Accounts for one recursive call.
class Recognizer::Descent {
 public:
  explicit Descent(Recognizer& owner) : depth_(owner.depth_) {
    if (depth_ == kMaxDescent || ++owner.work_ > kMaxWorkPerSymbol) fail_as_ambiguous();
    ++depth_;
  }
  ~Descent() { --depth_; }

 private:
  int& depth_;
};

Recognizer::Recognizer(const Program& program) : program_(&program), classes_(program.class_examples.size()) {
  number({});
  number({.has_empty = true});
}

Recognizer::State Recognizer::forget_all_but(State state) {
  std::vector<bool> needed(state + 1);
  needed[state] = true;
  for (State old = state; old > kFinished; --old) {
    if (!needed[old]) continue;
    for (const Top& top : states_[old].stacks->tops) needed[top.below] = true;
  }
  Recognizer fresh(*program_);
  std::vector<State> renumbered(state + 1);
  for (State old = 0; old <= state; ++old) {
    if (!needed[old]) continue;
    Stacks stacks = *states_[old].stacks;
    for (Top& top : stacks.tops) top.below = renumbered[top.below];
    renumbered[old] = fresh.number(std::move(stacks));
  }
  *this = std::move(fresh);
  return renumbered[state];
}

Recognizer::State Recognizer::first_next(State state, Symbol symbol) {
  work_ = 0;
  return derive(state, symbol);
}

Recognizer::State Recognizer::derive(State state, Symbol symbol) {
  const size_t slot = state * classes_ + program_->class_of[symbol];
  if (transitions_[slot] != kUnknown) return transitions_[slot];
  const Descent descent(*this);
  std::vector<State> results;
  for (const auto& [frame, below] : states_[state].stacks->tops) {
    feed(frame, below, symbol, results);
    if (!can_end(frame)) continue;
    if (const State after = derive(below, symbol); after != kDead) results.push_back(after);
  }
  const State result = unite(std::move(results));
  return transitions_[slot] = result;
}

// Adds the stacks that are left when the frame's part itself takes the symbol.
void Recognizer::feed(Frame frame, State below, Symbol symbol, std::vector<State>& out) {
  const Descent descent(*this);
  const Node& node = (*program_)[frame.part];
  switch (node.kind) {
    using enum Node::Kind;
    case kSymbol:
      if (node.first[symbol]) out.push_back(below);
      return;
    case kText:
      if (static_cast<uint8_t>(node.text[frame.position++]) != symbol) return;
      out.push_back(frame.position == node.text.size() ? below : push(frame, below));
      return;
    case kChoice:
      for (const Part part : node.parts) {
        if (can_start(part, symbol)) feed({part}, below, symbol, out);
      }
      return;
    case kRepeat:
      if (!can_start(node.parts[0], symbol)) return;
      if (node.max != kUnbounded || frame.count < node.min) ++frame.count;
      return feed({node.parts[0]}, frame.count == node.max ? below : push(frame, below), symbol, out);
    case kSequence: return feed_sequence(frame, below, symbol, out);
    case kAutomaton: return feed_automaton(frame, below, symbol, out);
  }
}

void Recognizer::feed_sequence(Frame frame, State below, Symbol symbol, std::vector<State>& out) {
  const std::vector<Part>& parts = (*program_)[frame.part].parts;
  while (frame.position < parts.size()) {
    const Part part = parts[frame.position++];
    if (can_start(part, symbol)) {
      feed({part}, frame.position == parts.size() ? below : push(frame, below), symbol, out);
    }
    if (!(*program_)[part].nullable) return;
  }
}

void Recognizer::feed_automaton(Frame frame, State below, Symbol symbol, std::vector<State>& out) {
  const Node& node = (*program_)[frame.part];
  const uint32_t steps = node.max == kUnbounded ? 0 : frame.count + 1;
  for (const auto& [label, target] : node.states[frame.position].edges) {
    const bool can_finish = uint64_t{steps} + node.states[target].steps_to_end <= node.max;
    if (can_finish && can_start(node.parts[label], symbol)) {
      feed({node.parts[label]}, push({frame.part, target, steps}, below), symbol, out);
    }
  }
}

bool Recognizer::can_end(Frame frame) const {
  const Node& node = (*program_)[frame.part];
  switch (node.kind) {
    using enum Node::Kind;
    case kSequence: return frame.position >= node.min;
    case kRepeat: return frame.count >= node.min;
    case kAutomaton: return node.states[frame.position].steps_to_end == 0;
    default: return node.nullable;
  }
}

Recognizer::State Recognizer::push(Frame frame, State below) { return number({.tops = {{frame, below}}}); }

Recognizer::State Recognizer::unite(std::vector<State> states) {
  std::ranges::sort(states);
  states.erase(std::ranges::unique(states).begin(), states.end());
  if (states.size() < 2) return states.empty() ? kDead : states[0];
  if (const auto known = unions_.find(states); known != unions_.end()) return known->second;

  Stacks united;
  std::vector<Top> tops;
  for (const State state : states) {
    const Stacks& stacks = *states_[state].stacks;
    united.has_empty |= stacks.has_empty;
    tops.insert(tops.end(), stacks.tops.begin(), stacks.tops.end());
  }
  work_ += std::ssize(tops);
  const Descent descent(*this);
  std::ranges::sort(tops);
  for (auto top = tops.begin(); top != tops.end();) {
    const Frame frame = top->frame;
    std::vector<State> belows;
    for (; top != tops.end() && top->frame == frame; ++top) belows.push_back(top->below);
    united.tops.push_back({frame, unite(std::move(belows))});
  }
  const State result = number(std::move(united));
  unions_.emplace(std::move(states), result);
  return result;
}

Recognizer::State Recognizer::number(Stacks stacks) {
  if (states_.size() == kMaxRecognizerStates) fail_as_ambiguous();
  const auto [entry, is_new] = numbers_.try_emplace(std::move(stacks), states_.size());
  if (is_new) {
    const auto ends = [&](const Top& top) { return can_end(top.frame) && is_complete(top.below); };
    const Stacks& stored = entry->first;
    states_.push_back({&stored, stored.has_empty || std::ranges::any_of(stored.tops, ends)});
    transitions_.resize(states_.size() * classes_, kUnknown);
  }
  return entry->second;
}

}  // namespace stoker::grammar
