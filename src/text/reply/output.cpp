#include "text/reply/output.h"

#include "text/reply/input.h"

namespace stoker::reply {

using Kind = ReplyPiece::Kind;

Output::Output(const Rules& rules)
    : rules_(rules),
      stretch_has_text_(rules.opening == Opening::kMidAnswer),
      drops_leading_newlines_(rules.opening == Opening::kAfterThinking) {
  if (rules.opening == Opening::kInThinking) begin_thinking();
}

void Output::begin_thinking() {
  end_stretch(0);
  kind_ = Kind::kReasoning;
  drops_leading_newlines_ = true;
}

void Output::end_thinking() {
  end_stretch(space_.find_last_not_of('\n') + 1);
  kind_ = Kind::kContent;
  drops_leading_newlines_ = true;
}

void Output::add_text(std::string_view text) {
  if (drops_leading_newlines_) {
    text.remove_prefix(std::min(text.find_first_not_of('\n'), text.size()));
    drops_leading_newlines_ = text.empty();
  }
  const bool marker_may_follow = is_thinking() || !rules_.tools.empty();
  const size_t shown = marker_may_follow ? text.find_last_not_of(kSpace) + 1 : text.size();
  if (shown > 0) {
    emit(kind_, std::exchange(space_, {}).append(text.substr(0, shown)));
    stretch_has_text_ = true;
  }
  space_ += text.substr(shown);
}

void Output::start_call(std::string name, std::string id) {
  drops_leading_newlines_ |= calls_started_ == 0 && !stretch_has_text_;
  // Keep what the format's templates would not put back when the reply returns as history.
  const bool keeps_space = rules_.format.calls == CallFormat::kHermes && !is_thinking();
  end_stretch(keeps_space ? space_.size() - (space_.ends_with('\n') ? 1 : 0) : 0);

  // A model may repeat a call that it wrote while thinking, and the tool must not run twice.
  const auto earlier = calls_in_thinking_.lower_bound({name, ""});
  const bool may_repeat = earlier != calls_in_thinking_.end() && earlier->first == name;
  Call::Fate fate = may_repeat ? Call::Fate::kHeld : Call::Fate::kStreamed;
  if (calls_shown_ > 0 && !rules_.parallel_calls) fate = Call::Fate::kDropped;

  ++calls_started_;
  call_ = Call{.name = std::move(name), .id = std::move(id), .fate = fate};
  if (fate == Call::Fate::kStreamed) show_call();
}

void Output::add_arguments(std::string_view json) {
  call_->arguments += json;
  if (call_->fate == Call::Fate::kStreamed) emit(Kind::kCallArguments, json);
}

void Output::end_call() {
  if (!call_) return;
  if (call_->fate == Call::Fate::kHeld && !calls_in_thinking_.contains({call_->name, call_->arguments})) {
    show_call();
  }
  if (call_->fate == Call::Fate::kStreamed) {
    const bool is_whole = type_of_json(call_->arguments) == kObject;
    if (is_whole) pieces_.push_back({Kind::kCallEnd, ""});
    has_broken_call_ |= !is_whole;
    if (is_thinking()) calls_in_thinking_.emplace(std::move(call_->name), std::move(call_->arguments));
  }
  call_.reset();
}

void Output::finish() {
  end_call();
  stretch_has_text_ |= calls_started_ == 0;
  end_stretch(space_.size());
}

void Output::move_pieces_to(std::vector<ReplyPiece>& out) {
  for (ReplyPiece& piece : pieces_) append_piece(out, std::move(piece));
  pieces_.clear();
}

void Output::emit(Kind kind, std::string_view text) {
  if (!text.empty()) append_piece(pieces_, {kind, std::string(text)});
}

void Output::show_call() {
  ++calls_shown_;
  call_->fate = Call::Fate::kStreamed;
  pieces_.push_back({Kind::kCallStart, call_->name, call_->id});
  emit(Kind::kCallArguments, call_->arguments);
}

// A stretch of nothing but white space is all framing.
void Output::end_stretch(size_t space_to_keep) {
  if (std::exchange(stretch_has_text_, false)) emit(kind_, space_.substr(0, space_to_keep));
  space_.clear();
}

}  // namespace stoker::reply
