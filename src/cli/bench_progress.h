#pragma once

#include <chrono>
#include <cstdio>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>
#include <unistd.h>

namespace stoker::cli {

// On standard error: one line that a terminal rewrites, or one line per task in a log.
class BenchProgress {
 public:
  void operator()(std::string_view task, int ended, int total) {
    const auto now = Clock::now();
    const bool is_new = task != task_;
    // A terminal can block, and this runs on the thread that times the replies.
    if (!is_new && (!on_terminal_ || now - shown_ < std::chrono::milliseconds(250))) return;
    task_ = task;
    shown_ = now;
    const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(now - start_).count();
    std::string line = fmt::format("[{}:{:02}] {}", seconds / 60, seconds % 60, task);
    if (on_terminal_ && total > 1) line += fmt::format(": {} of {} requests", ended, total);
    std::fputs((on_terminal_ ? kEraseLine + line : line + '\n').c_str(), stderr);
  }

  void clear() const {
    if (on_terminal_) std::fputs(kEraseLine, stderr);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr const char* kEraseLine = "\r\033[K";

  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_;
  std::string task_;
};

}  // namespace stoker::cli
