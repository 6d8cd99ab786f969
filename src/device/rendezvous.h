#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

namespace stoker {

// A barrier for the threads of a collective's ranks. Unlike std::barrier it has a time limit, and a rank that
// fails can release the others.
class Rendezvous {
 public:
  // The usual limit leaves time for the driver to compile kernels at the first start.
  explicit Rendezvous(int ranks, std::chrono::milliseconds limit = std::chrono::minutes(10))
      : ranks_(ranks), limit_(limit) {}

  // Returns once all ranks have called it. Throws Error if that takes too long, or with the first reason
  // given to `abandon`. After that, every call throws.
  void meet();
  void abandon(const std::string& reason);

 private:
  const int ranks_;
  const std::chrono::milliseconds limit_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int waiting_ = 0;
  std::atomic<uint64_t> meetings_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace stoker
