#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/syntax.h"

namespace stoker {

namespace reply {
struct OpenedCall;
}

// A call is one kCallStart, its kCallArguments and, once it is whole and valid JSON, one kCallEnd, with no
// other piece in between. A call that is cut short or broken has no kCallEnd, and its arguments are no JSON.
struct ReplyPiece {
  enum class Kind { kReasoning, kContent, kCallStart, kCallArguments, kCallEnd };

  Kind kind;
  std::string
      text;  // For kCallStart the tool's name; for kCallArguments the next stretch of one JSON object.
  // With kCallStart, the id that the model wrote, if any. End the id that the client sees with "_" and this,
  // and the history that it sends back renders to the tokens that were generated.
  std::string call_id = {};

  bool operator==(const ReplyPiece&) const = default;
};

// Adds a piece, joining it to the last one if it continues that one's text.
void append_piece(std::vector<ReplyPiece>& pieces, ReplyPiece piece);

// Splits one reply into reasoning, content and tool calls while it is generated. However the text is cut into
// chunks, the joined pieces are the same, and time is linear. Whole UTF-8 characters in give whole ones out.
// White space that only frames a marker is dropped; markup that is not meant as a call stays text.
class ReplyParser {
 public:
  // Whether the model ended the reply, or a limit did. What a limit cuts off is not mended, and a call that
  // counts only as the model's last word stays text.
  enum class End { kNatural, kCut };

  // Stop strings cut the answer, never the thinking. They cut a call only if they look like markup
  // themselves.
  explicit ReplyParser(const ReplySyntax& syntax, std::span<const std::string> stop_strings = {});
  ReplyParser(ReplyParser&&) noexcept;
  ~ReplyParser();

  // These add to `out` with append_piece. Text that may start a marker is held back until that is known.
  void push(std::string_view text, std::vector<ReplyPiece>& out);
  void finish(std::vector<ReplyPiece>& out, End end = End::kNatural);

  // For a control token that readers do not see. It may be a marker, or part of a stop string.
  void push_hidden(std::string_view spelling, std::vector<ReplyPiece>& out);

  // While they are paused, stop strings are ordinary text.
  void pause_stop_strings(bool is_paused);

  // The stop string that has ended the reply, or null. All that is left to do then is `finish`.
  const std::string* matched_stop() const;

  // After `finish`: there are calls, and each had its kCallEnd. The finish reason is `tool_calls` only if
  // this holds and the length limit did not end the reply.
  bool made_whole_calls() const;

  // For ReplyGuide.
  bool is_thinking() const;
  bool is_in_call() const;  // Of the answer.
  std::optional<reply::OpenedCall> take_opened_call();

 private:
  class Stages;
  std::unique_ptr<Stages> stages_;
};

}  // namespace stoker
