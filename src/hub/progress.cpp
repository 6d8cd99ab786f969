#include "hub/progress.h"

#include <algorithm>
#include <cstdio>

#include <unistd.h>

#include "base/log.h"
#include "base/units.h"

namespace stoker {
namespace {

constexpr const char* kClearLine = "\r\033[K";
constexpr Seconds kTerminalInterval{0.1};
constexpr Seconds kLogInterval{10};

}  // namespace

Progress::Progress(std::string name, std::optional<uint64_t> total_bytes, uint64_t present_bytes)
    : name_(std::move(name)),
      total_bytes_(total_bytes),
      initial_bytes_(present_bytes),
      on_terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (on_terminal_) std::fputs(kClearLine, stderr);
}

void Progress::update(uint64_t present_bytes) {
  const Clock::time_point now = Clock::now();
  if (now - shown_ < (on_terminal_ ? kTerminalInterval : kLogInterval)) return;
  shown_ = now;

  initial_bytes_ = std::min(initial_bytes_, present_bytes);  // The server may have started over.
  const double rate = std::max(1.0, (present_bytes - initial_bytes_) / Seconds(now - started_).count());
  std::string line =
      fmt::format("{} at {}/s", format_size(present_bytes), format_size(static_cast<uint64_t>(rate)));
  if (total_bytes_) {
    const auto left = static_cast<uint64_t>((*total_bytes_ - present_bytes) / rate);
    line = fmt::format("{:3.0f}%, {}, {}:{:02} left", 100.0 * present_bytes / *total_bytes_, line, left / 60,
                       left % 60);
  }
  if (on_terminal_) {
    std::fputs((kClearLine + line).c_str(), stderr);
  } else {
    log::info("{}: {}", name_, line);
  }
}

}  // namespace stoker
