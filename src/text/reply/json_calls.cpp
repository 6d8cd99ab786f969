#include <algorithm>
#include <cctype>

#include "text/reply/call_reader.h"

namespace stoker::reply {
namespace {

constexpr std::string_view kTagStart = "<";  // Where a model forgets a brace, the closing tag ends the value.

// Text that is no call is read again. Every call marker holds a "_", so if such text ends at one of these, at
// most two readings overlap and the time stays linear.
constexpr std::string_view kSignsOfMarker = "<_\\";

// Finds the end of one JSON value without judging it. Models write line breaks raw in strings; it escapes
// them.
class ValueScanner {
 public:
  // The next stretch of the value, which also ends before any of `strays` outside a string.
  std::string scan(Input& in, std::string_view strays) {
    if (is_fresh_) in.skip_space();
    std::string json;
    size_t count = 0;
    for (const char byte : in.rest()) {
      is_over_ =
          is_over_ || (!in_string_ && (is_among(byte, strays) || (depth_ == 0 && is_among(byte, ",}]"))));
      if (is_over_) break;
      ++count;
      add(byte, json);
    }
    in.take_bytes(count);
    return json;
  }

  bool is_over() const { return is_over_; }

 private:
  static bool is_among(char byte, std::string_view bytes) {
    return bytes.find(byte) != std::string_view::npos;
  }

  void add(char byte, std::string& json) {
    is_fresh_ = false;
    if (in_string_ && static_cast<unsigned char>(byte) < ' ') {
      json += escape_json({&byte, 1});
    } else {
      json += byte;
    }
    if (std::exchange(is_escaped_, false)) return;
    if (in_string_) {
      is_escaped_ = byte == '\\';
      in_string_ = byte != '"';
      is_over_ = !in_string_ && depth_ == 0;
    } else if (byte == '"') {
      in_string_ = true;
    } else if (byte == '{' || byte == '[') {
      ++depth_;
    } else if (byte == '}' || byte == ']') {
      is_over_ = --depth_ == 0;
    }
  }

  size_t depth_ = 0;
  bool is_fresh_ = true;
  bool in_string_ = false;
  bool is_escaped_ = false;
  bool is_over_ = false;
};

bool is_mistral_id(std::string_view id) {
  return id.size() == 9 &&
         std::ranges::all_of(id, [](unsigned char byte) { return std::isalnum(byte) != 0; });
}

// {"name": ..., "arguments": ...}, in any order. Arguments stream if all else that is needed came before
// them.
class JsonCallReader final : public CallReader {
 public:
  JsonCallReader(const Rules& rules, Output& out, Marked marked)
      : rules_(rules), out_(out), marked_(marked) {}

  Progress step(Input& in) override {
    if (state_ == State::kKey || state_ == State::kValue) return scan(in);
    in.skip_space();
    if (in.rest().empty()) return Progress::kWaiting;
    if (state_ == State::kColon) return in.take(":") ? enter(State::kBeforeValue) : Progress::kOver;
    if (state_ == State::kBeforeValue) return begin_value(in);
    if (in.take(",")) return Progress::kAdvanced;
    if (in.sees("\"")) return enter(State::kKey);
    if (in.take("}") && !arguments_) arguments_ = "{}";
    return Progress::kOver;
  }

  void close() override {
    if (is_started_ || !name_) return;
    if (state_ == State::kValue && is_arguments()) arguments_ = token_;
    if (!arguments_ && marked_ == Marked::kNo) return;
    out_.start_call(*name_, is_mistral_id(id_) ? id_ : "");
    const std::string given = arguments_.value_or("");
    out_.add_arguments(given == "null" || given == "\"\"" ? "{}" : unquote_json(given).value_or(given));
  }

 private:
  enum class State { kBeforeKey, kKey, kColon, kBeforeValue, kValue };

  bool is_arguments() const { return key_ == "arguments" || key_ == "parameters"; }

  Progress enter(State state) {
    state_ = state;
    scanner_ = {};
    token_.clear();
    return Progress::kAdvanced;
  }

  Progress begin_value(Input& in) {
    const bool id_follows = rules_.format.calls == CallFormat::kMistralList;
    streams_value_ = is_arguments() && name_ && !arguments_ && !id_follows && in.sees("{");
    if (streams_value_) {
      out_.start_call(*name_);
      is_started_ = true;
    }
    return enter(State::kValue);
  }

  Progress scan(Input& in) {
    const std::string json = scanner_.scan(in, name_ ? kTagStart : kSignsOfMarker);
    if (state_ == State::kValue && streams_value_) {
      out_.add_arguments(json);
    } else {
      token_ += json;
    }
    if (!scanner_.is_over()) return Progress::kWaiting;
    return state_ == State::kKey ? end_key() : end_value();
  }

  Progress end_key() {
    key_ = unquote_json(token_).value_or("");
    const bool belongs_to_call = is_arguments() || key_ == "name" || key_ == "type";
    return belongs_to_call || marked_ == Marked::kYes || is_started_ ? enter(State::kColon) : Progress::kOver;
  }

  Progress end_value() {
    if (is_arguments()) arguments_ = token_;
    if (key_ == "id") id_ = unquote_json(token_).value_or("");
    if (key_ == "name" && !name_) {
      std::string name = unquote_json(token_).value_or("");
      if (name.empty() || (marked_ == Marked::kNo && !rules_.tools.contains(name))) return Progress::kOver;
      name_ = std::move(name);
    }
    return enter(State::kBeforeKey);
  }

  const Rules& rules_;
  Output& out_;
  Marked marked_;

  State state_ = State::kBeforeKey;
  ValueScanner scanner_;
  std::string token_;
  std::string key_;
  bool streams_value_ = false;

  std::optional<std::string> name_;
  std::optional<std::string> arguments_;
  std::string id_;
  bool is_started_ = false;
};

// NAME[CALL_ID]ID[ARGS]{...}, where the id and both markers may be missing.
class MistralCallReader final : public CallReader {
 public:
  explicit MistralCallReader(Output& out) : out_(out) {}

  Progress step(Input& in) override {
    if (!is_started_) return read_head(in);
    out_.add_arguments(scanner_.scan(in, kTagStart));
    return scanner_.is_over() ? Progress::kOver : Progress::kWaiting;
  }

 private:
  Progress read_head(Input& in) {
    std::string& word = id_ ? *id_ : name_;
    word += in.take_until("[{ \n");
    if (word.size() > kMaxNameBytes) return Progress::kOver;
    if (!id_ && in.take(kMistralId)) {
      id_.emplace();
      return Progress::kAdvanced;
    }
    if (!in.take(kMistralArguments) && !in.sees("{"))
      return in.is_starved() ? Progress::kWaiting : Progress::kOver;
    if (name_.empty()) return Progress::kOver;
    out_.start_call(name_, id_ && is_mistral_id(*id_) ? *id_ : "");
    is_started_ = true;
    return Progress::kAdvanced;
  }

  Output& out_;
  std::string name_;
  std::optional<std::string> id_;
  bool is_started_ = false;
  ValueScanner scanner_;
};

}  // namespace

std::unique_ptr<CallReader> read_json_call(const Rules& rules, Output& out, Marked marked) {
  return std::make_unique<JsonCallReader>(rules, out, marked);
}

std::unique_ptr<CallReader> read_mistral_call(Output& out) {
  return std::make_unique<MistralCallReader>(out);
}

}  // namespace stoker::reply
