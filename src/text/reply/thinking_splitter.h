#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/reply/input.h"
#include "text/reply/markdown.h"
#include "text/reply/rules.h"

namespace stoker::reply {

struct Stretch {
  enum class Kind { kThinking, kClosingMarker, kAnswer };

  Kind kind;
  std::string text;
};

// Splits a reply into its thinking and its answer, and drops the line breaks after their markers. Only
// Gemma thinks again once it has begun to answer. A closing marker that the model only mentions is part of
// the thinking.
class ThinkingSplitter {
 public:
  explicit ThinkingSplitter(const Rules& rules);  // Borrows them.

  std::vector<Stretch> push(std::string_view text) { return read(text, /*is_last=*/false); }
  std::vector<Stretch> finish() { return read("", /*is_last=*/true); }

  bool is_thinking() const { return state_ == State::kBeforeThought || state_ == State::kThought; }

 private:
  enum class State { kBeforeThought, kThought, kBeforeAnswer, kAnswer };

  std::vector<Stretch> read(std::string_view text, bool is_last);

  // Each of these returns whether there is more to do with the text at hand.
  bool step(Input& in);
  bool read_before_thought(Input& in);
  bool read_thought(Input& in);
  bool read_before_answer(Input& in);
  bool read_answer(Input& in);
  bool enter(State state);

  bool is_mention(Input& after_marker) const;
  bool is_enclosed() const { return is_in_draft_ || markdown_.is_in_fence(); }
  void add(Stretch::Kind kind, std::string_view text);

  const Rules& rules_;
  ThinkingMarkers markers_;
  std::string unread_;
  std::vector<Stretch> stretches_;

  State state_ = State::kBeforeAnswer;
  bool follows_marker_;  // The prompt or the model has opened or closed a block.
  MarkdownState markdown_;
  bool is_in_draft_ = false;         // Of a call.
  bool is_in_call_ = false;          // Of the answer.
  bool is_in_quoted_block_ = false;  // A draft or a fence has opened a thinking block of its own.
};

}  // namespace stoker::reply
