#include <algorithm>

#include "text/reply/call_reader.h"

namespace stoker::reply {
namespace {

// Bare text as JSON of one of the types. Nothing if it is blank and cannot be a string.
std::optional<std::string> convert_value(std::string_view text, JsonTypes types) {
  const bool may_be_string = (types & kString) != 0;
  std::string_view json = text.substr(0, text.find_last_not_of(kSpace) + 1);
  if (json.empty() && !may_be_string) return std::nullopt;
  json.remove_prefix(std::min(json.find_first_not_of(kSpace), json.size()));

  // Templates print these three as Python does, so that is how models have learnt them.
  if (json == "True") json = "true";
  if (json == "False") json = "false";
  if (json == "None") json = "null";
  const JsonTypes fitting = may_be_string ? types & ~kString : kAnyType;
  return (type_of_json(json) & fitting) != 0 ? std::string(json) : quote_json(text);
}

// NAME><parameter=KEY>\nVALUE\n</parameter>...</function>, rewritten as a JSON object. Strings stream.
class XmlCallReader final : public CallReader {
 public:
  XmlCallReader(const Rules& rules, Output& out, Marked marked) : rules_(rules), out_(out), marked_(marked) {}

  Progress step(Input& in) override {
    switch (state_) {
      case State::kName:
      case State::kKey: return read_name(in);
      case State::kBeforeParameter: return read_tag(in);
      case State::kBeforeValue: return begin_value(in);
      case State::kValue: break;
    }
    return read_value(in);
  }

 private:
  enum class State { kName, kBeforeParameter, kKey, kBeforeValue, kValue };

  static Progress stuck(const Input& in) { return in.is_starved() ? Progress::kWaiting : Progress::kOver; }

  Progress enter(State state) {
    state_ = state;
    text_.clear();
    return Progress::kAdvanced;
  }

  Progress read_name(Input& in) {
    text_ += in.take_until("<>\n");
    if (!in.take(">")) return stuck(in);
    if (text_.empty()) return Progress::kOver;
    return state_ == State::kName ? begin_call() : begin_parameter();
  }

  Progress begin_call() {
    const auto tool = rules_.tools.find(text_);
    if (tool != rules_.tools.end()) parameters_ = &tool->second;
    if (parameters_ == nullptr && marked_ == Marked::kNo) return Progress::kOver;
    out_.start_call(text_);
    out_.add_arguments("{");
    return enter(State::kBeforeParameter);
  }

  Progress read_tag(Input& in) {
    in.skip_space();
    if (in.take(kParameterOpen)) return enter(State::kKey);
    if (!in.take(kFunctionClose) && !in.sees(frame_of(rules_.format.calls).close)) return stuck(in);
    out_.add_arguments("}");
    return Progress::kOver;
  }

  Progress begin_parameter() {
    key_ = text_;
    types_ = kString;
    if (parameters_ != nullptr) {
      const auto named = parameters_->named.find(key_);
      types_ = named == parameters_->named.end() ? parameters_->others : named->second;
    }
    return enter(State::kBeforeValue);
  }

  Progress begin_value(Input& in) {
    if (!in.take("\n") && in.is_starved()) return Progress::kWaiting;
    if (types_ == kString) add_member("\"");
    return enter(State::kValue);
  }

  Progress read_value(Input& in) {
    add_to_value(in.take_until("<\n"));
    if (in.rest().empty()) return Progress::kWaiting;
    Input ahead = in;
    if (take_end_of_value(ahead)) {
      in = ahead;
      return end_value();
    }
    if (ahead.is_starved()) return Progress::kWaiting;
    add_to_value(in.take_bytes(1));
    return Progress::kAdvanced;
  }

  // A value may itself hold "</parameter>", so the tag counts only if another one follows.
  bool take_end_of_value(Input& in) const {
    constexpr size_t kMostSpace = 32;
    const bool is_on_own_line = in.take("\n");
    if (rules_.is_constrained) return (is_on_own_line || (types_ & kString) != 0) && in.take(kParameterClose);
    if (is_on_own_line && in.sees("</function>\n</tool_call>")) return true;  // The model forgot the tag.
    if (!in.take(kParameterClose)) return false;
    in.skip_space(kMostSpace);
    return (in.rest().empty() && in.is_last()) || in.sees(kParameterOpen) || in.sees(kFunctionClose) ||
           in.sees(frame_of(rules_.format.calls).close);
  }

  void add_to_value(std::string_view text) {
    if (types_ == kString) return out_.add_arguments(escape_json(text));
    text_ += text;
  }

  Progress end_value() {
    if (types_ == kString) {
      out_.add_arguments("\"");
    } else if (const std::optional<std::string> json = convert_value(text_, types_)) {
      add_member(*json);
    }
    return enter(State::kBeforeParameter);
  }

  void add_member(const std::string& json) {
    out_.add_arguments(std::exchange(separator_, ", ") + quote_json(key_) + ": " + json);
  }

  const Rules& rules_;
  Output& out_;
  Marked marked_;
  const ParameterTypes* parameters_ = nullptr;  // Null for a tool that is not on offer.

  State state_ = State::kName;
  std::string text_;
  std::string key_;
  JsonTypes types_ = kString;
  std::string separator_;
};

}  // namespace

std::unique_ptr<CallReader> read_xml_call(const Rules& rules, Output& out, Marked marked) {
  return std::make_unique<XmlCallReader>(rules, out, marked);
}

}  // namespace stoker::reply
