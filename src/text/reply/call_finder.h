#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/reply/call_reader.h"
#include "text/reply/markdown.h"
#include "text/reply/output.h"
#include "text/reply/thinking_splitter.h"

namespace stoker::reply {

// Finds the calls in the thinking or in the answer, and passes them and all other text to the output.
//
// What follows a marker is read on trial: if no call comes of it, the finder goes back and reads it as text.
// Where a marker stands shows whether the model means it. Calls that may be drafts or examples are held, and
// become text as soon as anything else follows them.
class CallFinder {
 public:
  CallFinder(const Rules& rules, Stretch::Kind part, Output& out);  // Borrows the rules and the output.

  void push(std::string_view text) { read(text, /*is_last=*/false); }

  // For text that the model has ended. It may leave calls held.
  void finish() { read("", /*is_last=*/true); }
  bool holds_calls() const { return !held_.empty(); }
  void accept_held_calls();

  // Passes on what is undecided as text, and an open call as a broken one. Nothing more may be pushed.
  void give_up();

  std::optional<OpenedCall> take_opened_call() { return std::exchange(opened_, std::nullopt); }
  bool is_in_call() const { return state_ == State::kCall; }

 private:
  enum class State { kStart, kText, kFrame, kCall };
  enum class Standing { kMeant, kDoubtful, kQuoted };

  // Offsets in the buffer. If the trial fails, what lies between them is text, and reading resumes after it.
  struct Trial {
    size_t start;
    size_t resume;
  };

  void read(std::string_view text, bool is_last);

  // Each of these returns whether there is more to do with the text at hand.
  bool step();
  bool read_start();
  bool read_text();
  bool read_marker();
  bool read_frame();
  bool read_after_call();
  bool read_call();
  bool end_call(bool is_cut_short);
  bool begin_call(const std::function<std::unique_ptr<CallReader>(Call&)>& make_reader);
  bool go_back();
  bool enter(State state);

  Standing standing_here() const;
  bool is_open_for_good() const;
  void show_call();
  void add_text(std::string_view text);
  size_t offset() const { return buffer_.size() - in_.rest().size(); }

  const Rules& rules_;
  const CallFrame frame_;
  const bool is_thinking_;
  Output& out_;

  std::string buffer_;
  size_t position_ = 0;
  Input in_{"", false};  // A view of the buffer, during `read`.
  bool is_last_ = false;
  size_t erased_bytes_ = 0;
  size_t reread_bytes_ = 0;
  MarkdownState markdown_;
  std::string lead_in_;  // The end of the text since the last marker, with that one if it was quoted.

  State state_ = State::kText;
  std::optional<Trial> trial_;
  bool is_meant_ = true;
  Marked marked_ = Marked::kNo;
  bool is_after_call_ = false;  // In the frame.
  std::vector<Call> held_;

  std::optional<Call> call_;
  std::unique_ptr<CallReader> reader_;
  size_t shown_bytes_ = 0;          // Of its arguments.
  std::optional<size_t> head_end_;  // In the buffer, until the call is reported as opened.
  std::optional<OpenedCall> opened_;
};

}  // namespace stoker::reply
