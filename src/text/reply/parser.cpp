#include "text/reply/parser.h"

#include <algorithm>
#include <iterator>

#include "text/reply/call_finder.h"
#include "text/reply/channel_reader.h"
#include "text/reply/thinking_splitter.h"

namespace stoker {
namespace {

using reply::Stretch;

bool looks_like_markup(std::string_view stop) {
  const auto encloses = [&](char open, char close) {
    return stop.find(close, stop.find(open)) != std::string_view::npos;
  };
  return encloses('<', '>') || encloses('[', ']');
}

enum class StopScope { kWholeAnswer, kContent };

// "\n" or "Observation:" is meant for prose, and would tear a call apart.
StopStrings stops_for(StopScope scope, std::span<const std::string> all, const reply::Rules& rules) {
  std::vector<std::string> stops;
  std::ranges::copy_if(all, std::back_inserter(stops), [&](const std::string& stop) {
    const bool is_for_all = !rules.format.has_channels() && (rules.tools.empty() || looks_like_markup(stop));
    return is_for_all == (scope == StopScope::kWholeAnswer);
  });
  return StopStrings(stops);
}

}  // namespace

void append_piece(std::vector<ReplyPiece>& pieces, ReplyPiece piece) {
  const bool is_text = piece.kind != ReplyPiece::Kind::kCallStart && piece.kind != ReplyPiece::Kind::kCallEnd;
  if (is_text && !pieces.empty() && pieces.back().kind == piece.kind) {
    pieces.back().text += piece.text;
  } else {
    pieces.push_back(std::move(piece));
  }
}

// The text is split into thinking and answer, and each is searched for calls. Those at the end of the
// thinking count only if no answer follows. Where the reply has channels, those say all of this instead.
class ReplyParser::Stages {
 public:
  Stages(ReplySyntax syntax, std::span<const std::string> stops)
      : syntax_(std::move(syntax)),
        rules_(syntax_.rules()),
        splitter_(rules_),
        stops_(stops_for(StopScope::kWholeAnswer, stops, rules_)),
        out_(rules_, stops_for(StopScope::kContent, stops, rules_)),
        thoughts_(rules_, Stretch::Kind::kThinking, out_),
        answer_(rules_, Stretch::Kind::kAnswer, out_) {
    if (rules_.format.has_channels()) channels_.emplace(rules_, out_);
  }

  void push(std::string_view text) { channels_ ? channels_->push(text) : route(splitter_.push(text)); }

  void push_hidden(std::string_view spelling) {
    if (channels_) return channels_->push_token(spelling);
    if (syntax_.is_marker(spelling)) return push(spelling);
    if (!splitter_.is_thinking()) add_to_answer(stops_.push_hidden(spelling));
  }

  void finish(End end) {
    if (channels_) {
      channels_->finish(end == End::kCut);
      return out_.finish();
    }
    route(splitter_.finish());
    add_to_answer(stops_.finish());
    if (const std::string* stop = stops_.matched()) end = closes_call(*stop) ? End::kNatural : End::kCut;
    if (out_.is_thinking() && !finish_thinking(end)) answer_.push(leading_space_);
    if (end == End::kNatural) answer_.finish();
    end == End::kNatural ? answer_.accept_held_calls() : answer_.give_up();
    out_.finish();
  }

  void pause_stop_strings(bool is_paused) {
    stops_.set_paused(is_paused);
    out_.pause_stop_strings(is_paused);
  }

  const std::string* matched_stop() const {
    return out_.matched_stop() ? out_.matched_stop() : stops_.matched();
  }
  reply::Output& out() { return out_; }
  bool is_thinking() const { return channels_ ? channels_->is_thinking() : splitter_.is_thinking(); }
  bool is_in_call() const { return channels_ ? channels_->is_in_call() : answer_.is_in_call(); }
  auto take_opened_call() { return channels_ ? channels_->take_opened_call() : answer_.take_opened_call(); }

 private:
  void route(const std::vector<Stretch>& stretches) {
    for (const Stretch& stretch : stretches) {
      if (stops_.matched() != nullptr) return;
      if (stretch.kind == Stretch::Kind::kThinking) {
        if (!out_.is_thinking()) out_.begin_thinking();
        thoughts_.push(stretch.text);
      } else {
        const bool is_answer = stretch.kind == Stretch::Kind::kAnswer;
        add_to_answer(is_answer ? stops_.push(stretch.text) : stops_.push_hidden(stretch.text));
      }
    }
  }

  void add_to_answer(std::string_view text) {
    if (text.empty()) return;
    if (out_.is_thinking()) {
      if (reply::trimmed(text).empty()) {
        leading_space_ += text;
        return;
      }
      thoughts_.give_up();
      out_.end_thinking();
      answer_.push(std::exchange(leading_space_, {}));
    }
    answer_.push(text);
  }

  // For a reply without an answer. Returns whether its thinking ended in calls.
  bool finish_thinking(End end) {
    if (end == End::kNatural) thoughts_.finish();
    const bool has_calls = end == End::kNatural && thoughts_.holds_calls();
    if (!has_calls) thoughts_.give_up();
    if (has_calls || !splitter_.is_thinking()) out_.end_thinking();
    thoughts_.accept_held_calls();
    return has_calls;
  }

  static bool closes_call(std::string_view stop) {
    return reply::trimmed(stop) == reply::kTagFrame.close || reply::trimmed(stop) == reply::kFunctionClose;
  }

  const ReplySyntax syntax_;
  const reply::Rules& rules_;
  reply::ThinkingSplitter splitter_;
  StopStrings stops_;
  reply::Output out_;
  reply::CallFinder thoughts_;
  reply::CallFinder answer_;
  std::optional<reply::ChannelReader> channels_;
  std::string leading_space_;  // Of the answer. It does not yet make the thinking's last call a draft.
};

ReplyParser::ReplyParser(const ReplySyntax& syntax, std::span<const std::string> stop_strings)
    : stages_(std::make_unique<Stages>(syntax, stop_strings)) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

void ReplyParser::push(std::string_view text, std::vector<ReplyPiece>& out) {
  stages_->push(text);
  stages_->out().move_pieces_to(out);
}

void ReplyParser::push_hidden(std::string_view spelling, std::vector<ReplyPiece>& out) {
  stages_->push_hidden(spelling);
  stages_->out().move_pieces_to(out);
}

void ReplyParser::finish(std::vector<ReplyPiece>& out, End end) {
  stages_->finish(end);
  stages_->out().move_pieces_to(out);
}

void ReplyParser::pause_stop_strings(bool is_paused) { stages_->pause_stop_strings(is_paused); }
const std::string* ReplyParser::matched_stop() const { return stages_->matched_stop(); }
bool ReplyParser::made_whole_calls() const { return stages_->out().made_whole_calls(); }
bool ReplyParser::is_thinking() const { return stages_->is_thinking(); }
bool ReplyParser::is_in_call() const { return stages_->is_in_call(); }
std::optional<reply::OpenedCall> ReplyParser::take_opened_call() { return stages_->take_opened_call(); }

}  // namespace stoker
