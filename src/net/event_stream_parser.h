#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "base/units.h"

namespace stoker {

// Cuts a text/event-stream into events, however its bytes are split. Only `data` fields are kept.
class EventStreamParser {
 public:
  static constexpr uint64_t kMaxEventBytes = 4 * kMiB;

  // Calls `on_event` with the data of each event that `piece` completes. Throws Error past the limit.
  void feed(std::string_view piece, const std::function<void(std::string_view data)>& on_event);

 private:
  void take_line(const std::function<void(std::string_view data)>& on_event);

  std::string line_;
  std::string data_;  // Each field ends with a line feed.
  bool at_start_ = true;
  bool after_carriage_return_ = false;
};

}  // namespace stoker
