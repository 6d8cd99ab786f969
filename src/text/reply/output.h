#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/reply/parser.h"
#include "text/reply/rules.h"
#include "text/stop_strings.h"

namespace stoker::reply {

// Turns what the parser has recognised into pieces. It drops the white space that frames markers, the calls
// that must not count, and everything from a stop string in the content on.
class Output {
 public:
  Output(const Rules& rules, StopStrings stops);

  void begin_thinking();
  void end_thinking();
  bool is_thinking() const { return kind_ == ReplyPiece::Kind::kReasoning; }

  void add_text(std::string_view text);

  void start_call(const std::string& name, const std::string& id);
  void add_arguments(std::string_view json);
  void end_call(bool is_whole);
  int calls_started() const { return calls_started_; }

  void finish();
  bool made_whole_calls() const { return has_whole_call_ && !has_broken_call_; }
  const std::string* matched_stop() const { return stops_.matched(); }
  void pause_stop_strings(bool is_paused) { stops_.set_paused(is_paused); }

  void move_pieces_to(std::vector<ReplyPiece>& out);

 private:
  void emit(ReplyPiece::Kind kind, std::string text);
  void emit_text(std::string_view text);
  void end_stretch(size_t space_to_keep);

  const Rules& rules_;
  StopStrings stops_;
  std::vector<ReplyPiece> pieces_;

  ReplyPiece::Kind kind_ = ReplyPiece::Kind::kContent;
  std::string space_;  // Trailing white space, until it is known whether a marker follows.
  bool stretch_has_text_;
  bool drops_leading_newlines_ = false;

  int calls_started_ = 0;
  bool shows_call_ = false;
  bool has_whole_call_ = false;
  bool has_broken_call_ = false;
};

}  // namespace stoker::reply
