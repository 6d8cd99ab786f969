#include "net/event_stream_parser.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace stoker {

void EventStreamParser::feed(std::string_view piece, const std::function<void(std::string_view)>& on_event) {
  while (!piece.empty()) {
    if (std::exchange(after_carriage_return_, false) && piece.front() == '\n') piece.remove_prefix(1);
    const size_t length =
        std::ranges::find_if(piece, [](char c) { return c == '\n' || c == '\r'; }) - piece.begin();
    if (data_.size() + line_.size() + length > kMaxEventBytes) {
      fail("an event is larger than {}", format_size(kMaxEventBytes));
    }
    line_ += piece.substr(0, length);
    if (length == piece.size()) return;
    after_carriage_return_ = piece[length] == '\r';
    piece.remove_prefix(length + 1);
    take_line(on_event);
    line_.clear();
  }
}

void EventStreamParser::take_line(const std::function<void(std::string_view)>& on_event) {
  std::string_view line = line_;
  if (std::exchange(at_start_, false) && line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
  if (line.empty() && !data_.empty()) {
    data_.pop_back();
    on_event(data_);
    data_.clear();
  } else if (line.starts_with("data:") || line == "data") {
    line.remove_prefix(std::min<size_t>(line.size(), 5));
    if (line.starts_with(' ')) line.remove_prefix(1);
    data_.append(line).push_back('\n');
  }
}

}  // namespace stoker
