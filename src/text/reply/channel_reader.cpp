#include "text/reply/channel_reader.h"

#include <algorithm>
#include <array>

namespace stoker::reply {
namespace {

constexpr std::string_view kChannelToken = "<|channel|>";
constexpr std::string_view kMessageToken = "<|message|>";
constexpr std::string_view kConstrainToken = "<|constrain|>";
constexpr auto kBoundaryTokens =
    std::to_array<std::string_view>({"<|start|>", "<|end|>", "<|eom|>", "<|eot|>", "<|call|>", "<|return|>"});
constexpr std::string_view kRecipientKey = "to=";
constexpr std::string_view kFunctionsPrefix = "functions.";
constexpr size_t kMostHeaderBytes = 2 * kMaxNameBytes;

bool is_atem_tag(std::string_view text) { return text.starts_with("<atem:") || text.starts_with("</atem:"); }

}  // namespace

ChannelReader::ChannelReader(const Rules& rules, Output& out) : rules_(rules), out_(out) {
  if (rules.opening == Opening::kMidAnswer) part_ = Part::kAnswer;
}

bool ChannelReader::reads(std::string_view control_token) {
  return control_token == kChannelToken || control_token == kMessageToken ||
         control_token == kConstrainToken || std::ranges::count(kBoundaryTokens, control_token) > 0 ||
         is_atem_tag(control_token);
}

void ChannelReader::push(std::string_view text) {
  if (part_ == Part::kHeader) return add_to_header(text);
  if (part_ != Part::kCalls) return add_text(text);
  unread_ += text;
  read_calls(/*is_last=*/false);
}

void ChannelReader::push_token(std::string_view control_token) {
  if (is_atem_tag(control_token)) return push(control_token);
  if (!reads(control_token)) return;
  has_seen_token_ = true;
  const bool is_boundary = std::ranges::count(kBoundaryTokens, control_token) > 0;
  // A model may begin the next header without having ended its message.
  if (is_boundary || (part_ != Part::kHeader && control_token == kChannelToken))
    end_message(/*is_cut_short=*/false);
  if (is_boundary || part_ != Part::kHeader) return;
  if (control_token == kMessageToken) return begin_body();
  if (header_.size() < kMostHeaderBytes) header_ += control_token;
}

void ChannelReader::finish(bool is_cut_short) {
  const bool is_bare_word = part_ == Part::kHeader && !has_seen_token_ && !is_cut_short;
  if (is_bare_word && header_.find(kRecipientKey) == std::string::npos) out_.add_text(header_);
  end_message(is_cut_short);
}

// What cannot be a header is an answer that lacks one.
void ChannelReader::add_to_header(std::string_view text) {
  header_ += text;
  const std::string_view start =
      std::string_view(header_).substr(header_.starts_with(' ') ? 1 : 0, kRecipientKey.size());
  if (header_.size() <= kMostHeaderBytes + kChannelToken.size() &&
      (has_seen_token_ || kRecipientKey.starts_with(start)))
    return;
  begin_text(Part::kAnswer);
  add_text(std::exchange(header_, {}));
}

void ChannelReader::begin_body() {
  const size_t channel = header_.rfind(kChannelToken);
  const bool is_analysis =
      channel != std::string::npos &&
      trimmed(std::string_view(header_).substr(channel + kChannelToken.size())).starts_with("analysis");
  const std::string_view recipient = recipient_in_header();
  const bool is_to_nobody = recipient.empty() || recipient == "user" || recipient == "assistant";
  // In its analysis, gpt-oss may turn to the built-in tools of its training, which the client has not
  // offered.
  const bool is_to_built_in =
      is_analysis && !recipient.starts_with(kFunctionsPrefix) && !rules_.tools.contains(recipient);
  if (recipient == "self") return begin_text(Part::kThinking);
  if (is_to_nobody || is_to_built_in || rules_.tools.empty())
    return begin_text(is_analysis ? Part::kThinking : Part::kAnswer);

  out_.end_thinking();
  part_ = Part::kCalls;
  recipient_ = recipient;
  is_body_empty_ = true;
  calls_in_body_ = 0;
  follows_text_ = false;
  Call addressed(rules_);
  addressed.set_name(recipient);
  const bool is_harmony = rules_.format.calls == CallFormat::kHarmony;
  if (addressed.is_strict())
    opened_ = {addressed.name(), is_harmony ? CallHead::kBareName : CallHead::kAtemHeader, ""};
}

// Up to the next space, unless a tool on offer has one in its name.
std::string_view ChannelReader::recipient_in_header() const {
  const size_t key = header_.starts_with(kRecipientKey) ? 0 : header_.find(" to=");
  if (key == std::string::npos) return {};
  std::string_view rest = std::string_view(header_).substr(header_.find('=', key) + 1);
  rest = rest.substr(0, rest.find("<|"));
  const size_t prefix = rest.starts_with(kFunctionsPrefix) ? kFunctionsPrefix.size() : 0;
  while (!rules_.tools.contains(rest.substr(prefix)) && rest.find_first_of(kSpace) != std::string_view::npos)
    rest = rest.substr(0, rest.find_last_of(kSpace));
  return rest;
}

void ChannelReader::begin_text(Part part) {
  part_ = part;
  is_body_empty_ = true;
}

// Messages of one kind that follow each other are joined by a line break.
void ChannelReader::add_text(std::string_view text) {
  if (text.empty()) return;
  if (std::exchange(is_body_empty_, false)) {
    const bool is_reasoning = part_ == Part::kThinking && !rules_.format.thinking.close.empty();
    if (is_reasoning != out_.is_thinking()) {
      out_.end_thinking();
      if (is_reasoning) out_.begin_thinking();
    } else if (follows_text_) {
      out_.add_text("\n");
    }
    follows_text_ = true;
  }
  out_.add_text(text);
}

void ChannelReader::end_message(bool is_cut_short) {
  if (part_ == Part::kCalls) {
    if (!is_cut_short) read_calls(/*is_last=*/true);
    if (!call_ && calls_in_body_ == 0) {
      call_.emplace(rules_).set_name(recipient_);
      if (is_body_empty_ && !is_cut_short) call_->close();  // A tool without parameters needs no body.
    }
    if (call_) end_call();
    unread_.clear();
    opened_.reset();
  }
  part_ = Part::kHeader;
  header_.clear();
}

void ChannelReader::read_calls(bool is_last) {
  using enum CallReader::Progress;
  Input in(unread_, is_last);
  while (call_ || find_call(in)) {
    if (!call_) continue;
    const CallReader::Progress progress = reader_->step(in);
    if (call_->has_begun()) show_call();
    if (progress == kWaiting) break;
    if (progress == kOver) end_call();
  }
  unread_.erase(0, unread_.size() - in.rest().size());
}

// A body is one JSON object, or ATEM's elements. Whatever stands around those is dropped.
bool ChannelReader::find_call(Input& in) {
  in.skip_space();
  if (in.rest().empty()) return false;
  if (is_body_empty_ && in.take("{")) {
    call_.emplace(rules_).set_name(recipient_);
    call_->begin();
    reader_ = read_json_arguments(*call_);
  } else if (in.take(kAtemInvoke)) {
    reader_ = read_atem_call(call_.emplace(rules_));
  } else if (!in.is_starved()) {
    in.take_bytes(1);
  }
  is_body_empty_ = false;
  return !in.is_starved();
}

void ChannelReader::show_call() {
  if (shown_bytes_ == 0) out_.start_call(call_->name(), "");
  const std::string_view arguments = call_->arguments();
  out_.add_arguments(arguments.substr(std::exchange(shown_bytes_, arguments.size())));
}

void ChannelReader::end_call() {
  if (call_->name().empty()) call_->set_name(recipient_);
  show_call();
  out_.end_call(call_->is_whole());
  ++calls_in_body_;
  shown_bytes_ = 0;
  reader_.reset();
  call_.reset();
}

}  // namespace stoker::reply
