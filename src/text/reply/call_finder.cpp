#include "text/reply/call_finder.h"

#include <array>
#include <cctype>

namespace stoker::reply {
namespace {

// False starts may be read again this many times over, which keeps time linear.
constexpr size_t kMostRereadings = 8;
constexpr size_t kCodeIndent = 4;
constexpr size_t kLeadInBytes = 160;

// Words with which a model leads up to markup that it only shows. A false match costs little: the call
// still counts if the reply ends with it.
constexpr auto kWordsOfShowing = std::to_array<std::string_view>(
    {" example ",  " examples ",  " instance ",   " e g ",        " such as ",     " like this ",
     " like so ",  " look like ", " looks like ", " the format ", " this format ", " following format ",
     " the form ", " syntax ",    " would ",      " could ",      " might ",       " draft ",
     " says ",     " said ",      " wrote ",      " reads ",      " contains ",    " pre ",
     " not run ",  " t run ",     " never ",      "例如",         "示例",          "比如"});
constexpr auto kWordsOfDoing = std::to_array<std::string_view>({" let me ", " let s ", " i will ", " i ll "});

bool ends_sentence(std::string_view line) {
  line = line.substr(0, line.find_last_not_of(kSpace) + 1);
  const bool is_list_number = line.find_first_not_of(" \t0123456789") + 1 == line.size();
  if (is_list_number || line.ends_with("e.g.") || line.ends_with("i.e.")) return false;
  return std::ranges::any_of(std::initializer_list<std::string_view>{".", "!", "?", "。", "！", "？"},
                             [&](std::string_view mark) { return line.ends_with(mark); });
}

// In lower case, with a space for each other ASCII character, and one at either end.
std::string words_of(std::string_view text) {
  std::string words = " ";
  for (const unsigned char byte : text) {
    words += byte >= 0x80 || std::isalnum(byte) != 0 ? static_cast<char>(std::tolower(byte)) : ' ';
  }
  return words + ' ';
}

bool leads_up_to_example(std::string_view text) {
  text = trimmed(text);
  if (text.ends_with(R"(""")") || text.ends_with("<!--")) return true;
  if (ends_sentence(text)) return words_of(text).ends_with(" an example  ");
  text.remove_prefix(text.rfind('\n') + 1);
  size_t start = text.rfind(' ');
  while (start != std::string_view::npos && !ends_sentence(text.substr(0, start))) {
    start = text.substr(0, start).rfind(' ');
  }
  const std::string words = words_of(text.substr(start + 1));
  const auto is_said = [&](std::string_view cue) { return words.find(cue) != std::string::npos; };
  if (std::ranges::any_of(kWordsOfDoing, is_said)) return is_said(" an example ");
  return std::ranges::any_of(kWordsOfShowing, is_said);
}

}  // namespace

CallFinder::CallFinder(const Rules& rules, Stretch::Kind part, Output& out)
    : rules_(rules),
      frame_(frame_of(rules.format.calls)),
      is_thinking_(part == Stretch::Kind::kThinking),
      out_(out) {
  if (rules.tools.empty()) return;
  if (is_thinking_ == (rules.opening == Opening::kInThinking)) markdown_.add(rules.begun);
  if (!is_thinking_ && (rules.opening != Opening::kMidAnswer || rules.is_constrained)) {
    trial_ = {0, 0};
    state_ = State::kStart;
  }
}

void CallFinder::accept_held_calls() {
  for (const Call& call : std::exchange(held_, {})) {
    out_.start_call(call.name(), call.id());
    out_.add_arguments(call.arguments());
    out_.end_call(call.is_whole());
  }
}

void CallFinder::give_up() {
  if (is_in_call() && (!trial_ || is_open_for_good())) {
    show_call();
    out_.end_call(/*is_whole=*/false);
  } else {
    out_.add_text(std::string_view(buffer_).substr(trial_ ? trial_->start : position_));
  }
  held_.clear();
}

void CallFinder::read(std::string_view text, bool is_last) {
  // Under a grammar the answer is still to come, so whatever the thinking holds is a draft.
  if (rules_.tools.empty() || (is_thinking_ && rules_.is_constrained)) return out_.add_text(text);
  buffer_ += text;
  is_last_ = is_last;
  in_ = Input(std::string_view(buffer_).substr(position_), is_last);
  while (step()) {
  }
  if (head_end_ && (marked_ == Marked::kYes || call_->has_begun())) {
    opened_ = {call_->name(), *call_->head(), buffer_.substr(*std::exchange(head_end_, std::nullopt))};
  }
  position_ = offset();
  if (trial_) return;
  erased_bytes_ += position_;
  buffer_.erase(0, std::exchange(position_, 0));
}

bool CallFinder::step() {
  switch (state_) {
    case State::kStart: return read_start();
    case State::kText: return read_text();
    case State::kFrame: return read_frame();
    case State::kCall: break;
  }
  return read_call();
}

bool CallFinder::read_start() {
  in_.skip_space();
  if (rules_.is_constrained && in_.sees(frame_.open)) return read_marker();
  if (rules_.format.calls == CallFormat::kLlama3 && in_.take("{")) {
    return begin_call([&](Call& call) { return read_json_call(rules_, call, marked_); });
  }
  return !in_.is_starved() && go_back();
}

bool CallFinder::read_text() {
  add_text(in_.take_until("<["));
  if (in_.rest().empty()) return false;
  // Under a grammar, an answer is all calls or has none.
  const bool finds_calls = !rules_.is_constrained || out_.calls_started() > 0;
  const bool has_xml = rules_.format.calls == CallFormat::kQwenXml;
  if (finds_calls && (in_.sees(frame_.open) || (has_xml && in_.sees(kFunctionStart)))) return read_marker();
  if (in_.is_starved()) return false;
  add_text(in_.take_bytes(1));
  return true;
}

bool CallFinder::read_marker() {
  const Standing standing = rules_.is_constrained ? Standing::kMeant : standing_here();
  if (standing == Standing::kQuoted) {
    markdown_.add_markup();
    lead_in_ = in_.take_bytes(1);
    out_.add_text(lead_in_);
    return true;
  }
  is_meant_ = standing == Standing::kMeant && !is_thinking_;
  lead_in_.clear();
  const size_t start = offset();
  marked_ = in_.take(frame_.open) ? Marked::kYes : Marked::kNo;
  const bool stays_hidden = is_meant_ && frame_.opens_with_control_token;
  trial_ = {stays_hidden ? offset() : start, std::max(offset(), start + 1)};
  is_after_call_ = false;
  return enter(State::kFrame);
}

CallFinder::Standing CallFinder::standing_here() const {
  const std::string_view line = markdown_.line();
  const bool opens_inline_code = markdown_.is_in_inline_code() && line.ends_with('`');
  if (markdown_.is_in_fence_for_markup() || opens_inline_code || line.starts_with("> "))
    return Standing::kQuoted;
  const bool is_in_quoted_frame = trimmed(lead_in_) == frame_.open && in_.rest().starts_with(kFunctionStart);
  if (is_in_quoted_frame) return Standing::kQuoted;
  if (markdown_.is_in_fence() || markdown_.is_in_inline_code()) return Standing::kDoubtful;
  const bool is_set_off = markdown_.is_at_line_start()
                              ? line.size() < kCodeIndent && line.find('\t') == std::string_view::npos
                              : ends_sentence(line);
  return is_set_off && !leads_up_to_example(lead_in_) ? Standing::kMeant : Standing::kDoubtful;
}

bool CallFinder::read_frame() {
  in_.skip_space();
  if (is_after_call_ && (read_after_call() || in_.is_starved())) return !in_.is_starved();
  if (is_after_call_ && in_.sees_end() && holds_calls()) {
    return !trimmed(std::string_view(buffer_).substr(trial_->resume)).empty() && go_back();
  }
  if (in_.sees(frame_.open)) return go_back();
  if (!is_after_call_ && in_.take("[")) return true;

  // Models that write one of these two forms at times slip into the other.
  if (frame_.open == kTagFrame.open && in_.sees(kFunctionStart)) {
    if (!holds_calls()) trial_->resume = offset() + 1;
    return begin_call([&](Call& call) { return read_xml_call(rules_, call, marked_); });
  }
  if (in_.take("{")) return begin_call([&](Call& call) { return read_json_call(rules_, call, marked_); });
  if (in_.is_starved()) return false;
  const CallFormat format = rules_.format.calls;
  if (format == CallFormat::kGemma && !is_after_call_) return begin_call(read_gemma_call);
  const bool is_mistral = format == CallFormat::kMistralList || format == CallFormat::kMistralArgs;
  return is_mistral && !is_after_call_ ? begin_call(read_mistral_call) : go_back();
}

// Returns whether it has read something that closes a call, or that leads to the next.
bool CallFinder::read_after_call() {
  if (in_.take(frame_.close)) {
    marked_ = Marked::kNo;
    trial_->resume = offset();
    if (is_meant_) trial_.reset();
    return enter(is_meant_ ? State::kText : State::kFrame);
  }
  if (in_.take(kFunctionClose) || in_.take("}")) {
    trial_->resume = offset();
    if (is_meant_) trial_->start = offset();
    return true;
  }
  if (holds_calls() && in_.sees(frame_.open)) {
    // A call inside a sentence has nothing to do with one in the next paragraph.
    const bool is_apart = std::string_view(buffer_).substr(0, offset()).ends_with("\n\n");
    if (is_apart && !markdown_.is_at_line_start()) return false;
    marked_ = Marked::kYes;
    is_after_call_ = false;
    return in_.take(frame_.open);
  }
  return in_.take(",") || in_.take(";");
}

bool CallFinder::begin_call(const std::function<std::unique_ptr<CallReader>(Call&)>& make_reader) {
  reader_ = make_reader(call_.emplace(rules_));
  shown_bytes_ = 0;
  return enter(State::kCall);
}

bool CallFinder::read_call() {
  using enum CallReader::Progress;
  const bool had_head = call_->head().has_value();
  const auto progress = reader_->step(in_);
  if (is_meant_ && !had_head && call_->head() && call_->is_strict()) head_end_ = offset();
  if (is_meant_ && call_->has_begun()) show_call();
  if (progress == kOver || (progress == kWaiting && is_last_))
    return end_call(/*is_cut_short=*/in_.rest().empty());
  return progress == kAdvanced;
}

bool CallFinder::end_call(bool is_cut_short) {
  head_end_.reset();
  opened_.reset();
  is_after_call_ = true;
  if (is_cut_short && is_last_ && is_open_for_good()) show_call();
  if (!trial_) {
    out_.end_call(call_->is_whole());
    markdown_ = {};
    trial_ = {offset(), offset()};
    return enter(State::kFrame);
  }
  if (!call_->is_closed()) return go_back();
  trial_->resume = offset();
  held_.push_back(std::move(*call_));
  return held_.back().is_on_offer() ? enter(State::kFrame) : go_back();
}

// Whether a call that stops here is a broken one, rather than text.
bool CallFinder::is_open_for_good() const {
  return is_meant_ && marked_ == Marked::kYes && call_->is_on_offer();
}

void CallFinder::show_call() {
  if (std::exchange(trial_, std::nullopt)) out_.start_call(call_->name(), call_->id());
  const std::string_view arguments = call_->arguments();
  out_.add_arguments(arguments.substr(std::exchange(shown_bytes_, arguments.size())));
}

bool CallFinder::go_back() {
  auto [start, resume] = *std::exchange(trial_, std::nullopt);
  reread_bytes_ += std::max(offset(), resume) - resume;
  if (reread_bytes_ > kMostRereadings * (erased_bytes_ + offset())) resume = std::max(offset(), resume);

  const std::string_view text = std::string_view(buffer_).substr(start, resume - start);
  holds_calls() ? markdown_.add_markup() : markdown_.add(text);
  out_.add_text(text);
  held_.clear();
  in_ = Input(std::string_view(buffer_).substr(resume), is_last_);
  return enter(State::kText);
}

bool CallFinder::enter(State state) {
  state_ = state;
  return true;
}

void CallFinder::add_text(std::string_view text) {
  markdown_.add(text);
  lead_in_ += text;
  lead_in_.erase(0, lead_in_.size() - std::min(lead_in_.size(), kLeadInBytes));
  out_.add_text(text);
}

}  // namespace stoker::reply
