#include "text/reply/output.h"

#include <utility>

#include "text/reply/input.h"

namespace stoker::reply {

using Kind = ReplyPiece::Kind;

Output::Output(const Rules& rules, StopStrings stops)
    : rules_(rules), stops_(std::move(stops)), stretch_has_text_(rules.opening == Opening::kMidAnswer) {}

void Output::begin_thinking() {
  if (!is_thinking() && stretch_has_text_) end_stretch(space_.size());
  kind_ = Kind::kReasoning;
}

void Output::end_thinking() {
  end_stretch(space_.find_last_not_of('\n') + 1);
  kind_ = Kind::kContent;
}

void Output::add_text(std::string_view text) {
  if (drops_leading_newlines_) {
    text.remove_prefix(std::min(text.find_first_not_of('\n'), text.size()));
    drops_leading_newlines_ = text.empty();
  }
  const bool marker_may_follow = is_thinking() || !rules_.tools.empty();
  const size_t shown = marker_may_follow ? text.find_last_not_of(kSpace) + 1 : text.size();
  if (shown > 0) {
    emit_text(std::exchange(space_, {}).append(text.substr(0, shown)));
    stretch_has_text_ = true;
  }
  space_ += text.substr(shown);
}

void Output::start_call(const std::string& name, const std::string& id) {
  drops_leading_newlines_ |= calls_started_ == 0 && !stretch_has_text_;
  // Keep what the format's templates would not put back when the reply returns as history.
  const bool keeps_space = rules_.format.calls == CallFormat::kHermes;
  end_stretch(keeps_space ? space_.size() - (space_.ends_with('\n') ? 1 : 0) : 0);

  shows_call_ = stops_.matched() == nullptr && (calls_started_ == 0 || rules_.parallel_calls);
  ++calls_started_;
  if (shows_call_) pieces_.push_back({Kind::kCallStart, name, id});
}

void Output::add_arguments(std::string_view json) {
  if (shows_call_) emit(Kind::kCallArguments, std::string(json));
}

void Output::end_call(bool is_whole) {
  if (!shows_call_) return;
  if (is_whole) pieces_.push_back({Kind::kCallEnd, ""});
  has_whole_call_ |= is_whole;
  has_broken_call_ |= !is_whole;
}

void Output::finish() {
  stretch_has_text_ |= calls_started_ == 0;
  end_stretch(space_.size());
}

void Output::move_pieces_to(std::vector<ReplyPiece>& out) {
  for (ReplyPiece& piece : pieces_) append_piece(out, std::move(piece));
  pieces_.clear();
}

void Output::emit(Kind kind, std::string text) {
  if (!text.empty()) append_piece(pieces_, {kind, std::move(text)});
}

void Output::emit_text(std::string_view text) {
  emit(kind_, is_thinking() ? std::string(text) : stops_.push(text));
}

// A stretch of nothing but white space is all framing.
void Output::end_stretch(size_t space_to_keep) {
  if (std::exchange(stretch_has_text_, false)) emit_text(space_.substr(0, space_to_keep));
  space_.clear();
  emit(Kind::kContent, stops_.finish());
}

}  // namespace stoker::reply
