#pragma once

#include <algorithm>
#include <string_view>

namespace stoker::reply {

constexpr std::string_view kSpace = " \t\r\n";

// The unread part of a stream that has arrived so far. A copy can look ahead.
//
// A reader must not act on what it has failed to see while `is_starved`: more text could change the answer.
// That rule alone makes the result independent of how the stream is cut.
class Input {
 public:
  Input(std::string_view text, bool is_last) : rest_(text), is_last_(is_last) {}

  std::string_view rest() const { return rest_; }
  bool is_last() const { return is_last_; }
  bool is_starved() const { return is_starved_; }

  // False too while only a start of `text` has arrived, and ever after that. An empty text is never seen.
  bool sees(std::string_view text) {
    if (is_starved_ || text.empty()) return false;
    if (rest_.starts_with(text)) return true;
    is_starved_ = !is_last_ && text.starts_with(rest_);
    return false;
  }

  bool take(std::string_view text) {
    if (!sees(text)) return false;
    take_bytes(text.size());
    return true;
  }

  std::string_view take_bytes(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // Up to the first of the bytes, or all that there is.
  std::string_view take_until(std::string_view bytes) { return take_bytes(rest_.find_first_of(bytes)); }

  void skip_space(size_t most = std::string_view::npos) {
    take_bytes(std::min(rest_.substr(0, most).find_first_not_of(kSpace), most));
  }

 private:
  std::string_view rest_;
  bool is_last_;
  bool is_starved_ = false;
};

}  // namespace stoker::reply
