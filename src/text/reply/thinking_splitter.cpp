#include "text/reply/thinking_splitter.h"

#include <utility>

namespace stoker::reply {
namespace {

bool take_one_of(Input& in, std::string_view bytes) {
  return std::ranges::any_of(bytes, [&](const char& byte) { return in.take({&byte, 1}); });
}

bool sees_draft(Input& in) {
  return in.sees_that([](Input& call) { return call.take(kTagFrame.open) && take_one_of(call, "\n{<"); });
}

// Whether a marker after this much of a line is inside a sentence, a quotation or inline code.
bool leads_up_to_mention(std::string_view line) {
  if (line.size() < 2) return false;
  const char before = line[line.size() - 2];
  if (is_one_of(line.back(), "`\"'(")) return before == ' ';
  return line.back() == ' ' && before >= 'a' && before <= 'z';
}

}  // namespace

ThinkingSplitter::ThinkingSplitter(const Rules& rules)
    : rules_(rules), markers_(rules.format.thinking), follows_marker_(rules.opening != Opening::kMayThink) {
  if (rules.opening == Opening::kInThinking) state_ = State::kBeforeThought;
  if (rules.opening == Opening::kAtAnswer || rules.opening == Opening::kMidAnswer) state_ = State::kAnswer;
}

std::vector<Stretch> ThinkingSplitter::read(std::string_view text, bool is_last) {
  Input in(unread_.append(text), is_last);
  while (step(in)) {
  }
  unread_.erase(0, unread_.size() - in.rest().size());
  return std::exchange(stretches_, {});
}

bool ThinkingSplitter::step(Input& in) {
  switch (state_) {
    case State::kBeforeThought: return read_before_thought(in);
    case State::kThought: return read_thought(in);
    case State::kBeforeAnswer: return read_before_answer(in);
    case State::kAnswer: break;
  }
  return read_answer(in);
}

// Gemma at times adds an empty block, or a lone marker, to its answer, or goes back to thinking.
bool ThinkingSplitter::read_answer(Input& in) {
  add(Stretch::Kind::kAnswer,
      markers_.may_be_mentioned ? in.take_bytes(in.rest().size()) : in.take_until("<"));
  if (in.rest().empty()) return false;
  const auto is_empty_block = [&](Input& tags) {
    if (!tags.take(markers_.open)) return false;
    tags.skip_space(kMostSpaceAhead);
    return tags.take(markers_.close);
  };
  const CallFrame call = frame_of(rules_.format.calls);
  if (in.sees(call.open)) is_in_call_ = true;
  if (in.sees(call.close)) is_in_call_ = false;
  // In a call's arguments or under a grammar, markers are data.
  if (!is_in_call_ && !rules_.is_constrained) {
    if (in.take(markers_.close) || in.take_if(is_empty_block)) return true;
    if (in.take_if([&](Input& tag) { return tag.take(markers_.open) && tag.take("\n"); }))
      return enter(State::kBeforeThought);
  }
  if (in.is_starved()) return false;
  add(Stretch::Kind::kAnswer, in.take_bytes(1));
  return true;
}

// A model may repeat the marker that its prompt ends with.
bool ThinkingSplitter::read_before_thought(Input& in) {
  if (in.take("\n") || in.take_if([&](Input& tag) { return tag.take(markers_.open) && tag.take("\n"); }))
    return true;
  return !in.is_starved() && enter(State::kThought);
}

bool ThinkingSplitter::read_thought(Input& in) {
  add(Stretch::Kind::kThinking, in.take_until("<["));
  if (in.rest().empty()) return false;
  is_in_quoted_block_ &= is_enclosed();
  if (in.take_if([&](Input& ahead) { return ahead.take(markers_.close) && !is_mention(ahead); })) {
    add(Stretch::Kind::kClosingMarker, markers_.close);
    follows_marker_ = true;
    markdown_ = {};
    is_in_draft_ = false;
    return enter(State::kBeforeAnswer);
  }
  if (sees_draft(in)) is_in_draft_ = true;
  if (in.sees(kTagFrame.close)) is_in_draft_ = false;
  if (in.sees(markers_.open) && markdown_.is_at_line_start()) is_in_quoted_block_ = true;
  if (in.sees(markers_.close)) is_in_quoted_block_ = false;
  if (in.is_starved()) return false;
  add(Stretch::Kind::kThinking, in.take_bytes(1));
  return true;
}

// Where there is doubt the thinking ends, since the other mistake would swallow the whole answer.
bool ThinkingSplitter::is_mention(Input& after_marker) const {
  if (!markers_.may_be_mentioned) return false;
  // A grammar must know at once whether the answer begins, and cannot wait for what follows.
  if (rules_.is_constrained) return leads_up_to_mention(markdown_.line());
  if (is_in_quoted_block_) return true;
  if (markdown_.is_at_line_start()) return markdown_.is_in_fence() && after_marker.sees("\n```");

  const std::string_view line = markdown_.line();
  const bool follows_sentence = is_one_of(line[line.find_last_not_of(kSpace)], ".!?");
  if (follows_sentence || after_marker.sees("\n") || after_marker.sees_end()) return false;
  if (is_enclosed() || markdown_.is_in_inline_code()) return true;
  if (is_one_of(line.back(), "\"'")) return after_marker.sees(line.substr(line.size() - 1));
  return is_one_of(line.back(), " (/") && after_marker.sees_that([](Input& prose) {
    return take_one_of(prose, ".,:;)") ||
           (prose.take(" ") && take_one_of(prose, "abcdefghijklmnopqrstuvwxyz"));
  });
}

// Models open a block that the prompt has ruled out, open a second one, and close one twice.
bool ThinkingSplitter::read_before_answer(Input& in) {
  if (follows_marker_ && in.take("\n")) return true;
  const bool has_idle_marker = in.take_if([&](Input& tags) {
    tags.skip_space(kMostSpaceAhead);
    const bool is_block = tags.take(markers_.open);
    tags.skip_space(kMostSpaceAhead);
    return tags.take(markers_.close) && (is_block || tags.sees("\n") || tags.sees_end());
  });
  follows_marker_ |= has_idle_marker;
  if (has_idle_marker) return true;
  const bool opens_block = in.take_if([&](Input& tag) {
    tag.skip_space(kMostSpaceAhead);
    return tag.take(markers_.open) && (!follows_marker_ || tag.sees("\n"));
  });
  return !in.is_starved() && enter(opens_block ? State::kBeforeThought : State::kAnswer);
}

bool ThinkingSplitter::enter(State state) {
  state_ = state;
  return true;
}

void ThinkingSplitter::add(Stretch::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (kind == Stretch::Kind::kThinking) markdown_.add(text);
  if (stretches_.empty() || stretches_.back().kind != kind) stretches_.push_back({kind, ""});
  stretches_.back().text += text;
}

}  // namespace stoker::reply
