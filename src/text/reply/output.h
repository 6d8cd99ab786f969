#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/reply/parser.h"
#include "text/reply/rules.h"

namespace stoker::reply {

// Turns what the parser has recognised into pieces. It drops the white space that frames markers, and the
// calls that must not count.
class Output {
 public:
  explicit Output(const Rules& rules);

  void begin_thinking();
  void end_thinking();
  bool is_thinking() const { return kind_ == ReplyPiece::Kind::kReasoning; }

  void add_text(std::string_view text);

  void start_call(std::string name, std::string id = {});
  void add_arguments(std::string_view json);
  void end_call();  // Nothing happens if none is open.
  int calls_started() const { return calls_started_; }

  void finish();
  bool made_whole_calls() const { return calls_shown_ > 0 && !has_broken_call_; }

  void move_pieces_to(std::vector<ReplyPiece>& out);

 private:
  struct Call {
    enum class Fate { kStreamed, kHeld, kDropped };

    std::string name;
    std::string id;
    std::string arguments;
    Fate fate;
  };

  void emit(ReplyPiece::Kind kind, std::string_view text);
  void show_call();
  void end_stretch(size_t space_to_keep);

  const Rules& rules_;
  std::vector<ReplyPiece> pieces_;

  ReplyPiece::Kind kind_ = ReplyPiece::Kind::kContent;
  std::string space_;  // Trailing white space, until it is known whether a marker follows.
  bool stretch_has_text_;
  bool drops_leading_newlines_;

  std::optional<Call> call_;
  std::set<std::pair<std::string, std::string>> calls_in_thinking_;  // Name and arguments.
  int calls_started_ = 0;
  int calls_shown_ = 0;
  bool has_broken_call_ = false;
};

}  // namespace stoker::reply
