#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/descriptor.h"
#include "base/units.h"
#include "formats/model_file.h"
#include "runner/start_options.h"

namespace stoker {

// Brings weights from storage into the page cache, on threads of its own and ahead of their loading. Page
// faults alone would leave the disk idle half of the time, and turn a read error into a crash.
class WeightReader final : public WeightSource {
 public:
  // Starts at once, in that order. A bandwidth of 0 is no limit. Throws Error.
  WeightReader(const ModelFiles& files, std::span<const Weight> order, uint64_t bytes_per_second);
  ~WeightReader() override;

  // Weights that were not listed count as read.
  void await(std::span<const Weight> weights) override;
  void stop() override;

  // `await` tells the watcher how far it has got, ten times a second or more. Safe from any thread.
  void watch(std::function<void(uint64_t bytes)> watcher);
  Seconds waiting_time() const;  // Spent in `await`.

 private:
  using Clock = std::chrono::steady_clock;

  struct Source {
    std::string name;  // Without its folder, since /health shows errors to anyone.
    Descriptor file;
  };

  struct Piece {
    const Source* source;
    uint64_t offset;
    uint64_t bytes;
    uint64_t bytes_before;  // Of all earlier pieces.
    bool is_read = false;
  };

  struct PieceRange {
    size_t first;
    size_t end;
  };

  void cut(const ModelFiles& files, std::span<const std::byte> part);
  void await(std::span<const Piece> pieces);
  void work();
  bool has_work();
  std::optional<std::string> read(const Piece& piece) const;  // Returns what went wrong.

  const uint64_t bytes_per_second_;
  const uint64_t lead_bytes_;
  const Descriptor sink_;
  std::vector<Source> sources_;
  std::unordered_map<const std::byte*, PieceRange> pieces_of_;

  mutable std::mutex mutex_;  // Guards this group.
  std::condition_variable work_changed_;
  std::condition_variable piece_ended_;
  std::vector<Piece> pieces_;
  size_t next_ = 0;
  int open_reads_ = 0;
  uint64_t awaited_bytes_ = 0;
  uint64_t read_bytes_ = 0;
  std::function<void(uint64_t)> watcher_;
  Seconds waiting_time_{};
  Clock::time_point paid_until_;
  std::optional<std::string> failure_;  // Halts reading.
  bool is_failure_reported_ = false;
  bool is_stopped_ = false;

  std::vector<std::jthread> threads_;
};

}  // namespace stoker
