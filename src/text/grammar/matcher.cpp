#include "text/grammar/matcher.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/grammar/char_set.h"
#include "text/grammar/program.h"
#include "text/grammar/recognizer.h"
#include "text/grammar/token_index.h"
#include "text/tokenizer/tokenizer.h"

namespace stoker {
namespace grammar {
namespace {

using State = Recognizer::State;

constexpr size_t kNodesWorthCaching = 2000;  // Fewer are walked about as fast as a mask is copied.
constexpr size_t kMaxCachedMasks = 128;
constexpr size_t kStatesBetweenCleanups = 20'000;  // Some megabytes.

// Finds out how many plain characters, whichever they are, can follow a state.
class PlainTextProbe {
 public:
  explicit PlainTextProbe(const Program& program) {
    for (const Utf8Form& form : utf8_forms(CharSet::unescaped_in_json())) {
      auto& steps = forms_.emplace_back();
      for (const auto& [first, last] : form) {
        std::vector<Symbol>& symbols = steps.emplace_back();
        for (char32_t byte = first; byte <= last; ++byte) {
          const Symbol example = program.class_examples[program.class_of[byte]];
          if (std::ranges::count(symbols, example) == 0) symbols.push_back(example);
        }
      }
    }
  }

  // May say less than is so.
  int safe_chars(Recognizer& recognizer, State state) const {
    std::vector<State> reached{state};
    for (int chars = 0; chars < TokenIndex::kMaxPlainChars; ++chars) {
      std::vector<State> after;
      for (const auto& steps : forms_) {
        std::vector<State> partway = reached;
        for (const auto& symbols : steps) partway = successors(recognizer, partway, symbols);
        for (const State next : partway) note(after, next);
        if (after.size() > kMaxTracked || std::ranges::count(after, Recognizer::kDead) != 0) return chars;
      }
      if (after == reached) break;
      reached = std::move(after);
    }
    return TokenIndex::kMaxPlainChars;
  }

 private:
  static constexpr size_t kMaxTracked = 64;

  static void note(std::vector<State>& states, State state) {
    if (std::ranges::find(states, state) == states.end()) states.push_back(state);
  }

  static std::vector<State> successors(Recognizer& recognizer, const std::vector<State>& states,
                                       const std::vector<Symbol>& symbols) {
    std::vector<State> result;
    for (const State state : states) {
      for (const Symbol symbol : symbols) note(result, recognizer.next(state, symbol));
    }
    return result;
  }

  std::vector<std::vector<std::vector<Symbol>>> forms_;  // [form, byte]: one symbol of each class.
};

}  // namespace
}  // namespace grammar

GrammarVocabulary::GrammarVocabulary(const Tokenizer& tokenizer)
    : index_(std::make_unique<grammar::TokenIndex>(tokenizer)) {}
GrammarVocabulary::~GrammarVocabulary() = default;

size_t GrammarVocabulary::mask_words() const { return index_->mask_words(); }

class GrammarMatcher::Progress {
 public:
  Progress(std::shared_ptr<const grammar::Program> program, const grammar::TokenIndex& index)
      : program_(std::move(program)), index_(index) {}

  void fill_mask(std::span<uint32_t> mask) {
    STOKER_CHECK(mask.size() >= index_.mask_words());
    fill_with_text_tokens(mask);
    for (const TokenId token : program_->control_tokens) {
      if (after(token) != kDead) grammar::allow_token(mask, token);
    }
    if (is_complete()) {
      for (const TokenId token : index_.tokenizer().end_of_generation()) grammar::allow_token(mask, token);
    }
    if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) {
      fail("the model has no token with which the constrained output could go on");
    }
  }

  bool accept(TokenId token) {
    if (index_.tokenizer().ends_generation(token)) return is_complete();
    const grammar::State next = after(token);
    if (next == kDead) return false;
    state_ = next;
    if (recognizer_.state_count() > next_cleanup_) {
      state_ = recognizer_.forget_all_but(state_);
      masks_.clear();
      next_cleanup_ = recognizer_.state_count() + grammar::kStatesBetweenCleanups;
    }
    return true;
  }

  bool is_complete() const { return recognizer_.is_complete(state_); }

 private:
  static constexpr grammar::State kDead = grammar::Recognizer::kDead;

  void fill_with_text_tokens(std::span<uint32_t> mask) {
    if (const auto cached = masks_.find(state_); cached != masks_.end()) {
      std::ranges::fill(std::ranges::copy(cached->second, mask.begin()).out, mask.end(), 0);
      return;
    }
    const int plain_chars = probe_.safe_chars(recognizer_, state_);
    if (index_.find_tokens(recognizer_, state_, plain_chars, mask) < grammar::kNodesWorthCaching) return;
    if (masks_.size() == grammar::kMaxCachedMasks) masks_.clear();
    masks_[state_].assign(mask.data(), mask.data() + index_.mask_words());
  }

  grammar::State after(TokenId token) {
    if (index_.tokenizer().is_control(token)) {
      const std::vector<TokenId>& known = program_->control_tokens;
      const auto found = std::ranges::find(known, token);
      return found == known.end() ? kDead : recognizer_.next(state_, 256 + (found - known.begin()));
    }
    const std::string_view bytes = index_.tokenizer().bytes(token);
    grammar::State state = bytes.empty() ? kDead : state_;
    for (const char byte : bytes) state = recognizer_.next(state, static_cast<uint8_t>(byte));
    return state;
  }

  std::shared_ptr<const grammar::Program> program_;
  const grammar::TokenIndex& index_;
  grammar::PlainTextProbe probe_{*program_};
  grammar::Recognizer recognizer_{*program_};
  grammar::State state_ = recognizer_.start();
  size_t next_cleanup_ = grammar::kStatesBetweenCleanups;
  std::map<grammar::State, std::vector<uint32_t>> masks_;
};

GrammarMatcher::GrammarMatcher(const Grammar& grammar, const GrammarVocabulary& vocabulary)
    : progress_(std::make_unique<Progress>(grammar.program_, *vocabulary.index_)) {}
GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

void GrammarMatcher::fill_mask(std::span<uint32_t> mask) { progress_->fill_mask(mask); }
bool GrammarMatcher::accept(TokenId token) { return progress_->accept(token); }
bool GrammarMatcher::is_complete() { return progress_->is_complete(); }

}  // namespace stoker
