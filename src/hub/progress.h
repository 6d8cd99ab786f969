#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace stoker {

// Shows a download or a load on standard error: as one line that is redrawn on a terminal, and otherwise as a
// log line now and then.
class Progress {
 public:
  Progress(std::string name, std::optional<uint64_t> total_bytes, uint64_t present_bytes);
  Progress(const Progress&) = delete;
  ~Progress();

  void update(uint64_t present_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::string name_;
  std::optional<uint64_t> total_bytes_;
  uint64_t initial_bytes_;
  bool on_terminal_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point shown_ = started_;
};

}  // namespace stoker
