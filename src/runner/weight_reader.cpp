#include "runner/weight_reader.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include <fcntl.h>
#include <sys/sendfile.h>

#include "base/error.h"
#include "host/resources.h"

namespace stoker {
namespace {

// Enough requests in flight for an NVMe drive or a network, each long enough for the kernel to read ahead.
constexpr int kReadingThreads = 8;
constexpr uint64_t kMostPieceBytes = 16 * kMiB;

// Under a limit, reads are small and even.
constexpr uint64_t kPiecesPerSecond = 100;
constexpr uint64_t kLeastPieceBytes = 4 * kKiB;

Descriptor open_or_fail(const std::string& path, int mode) {
  Descriptor file(open(path.c_str(), mode | O_CLOEXEC));
  if (file.number() < 0) fail("cannot open {}: {}.", path, std::strerror(errno));
  return file;
}

}  // namespace

// Too long a lead would push its own pages out of the page cache.
WeightReader::WeightReader(const ModelFiles& files, std::span<const Weight> order, uint64_t bytes_per_second)
    : bytes_per_second_(bytes_per_second),
      lead_bytes_(read_ram().available / 4),
      sink_(open_or_fail("/dev/null", O_WRONLY)) {
  for (const ModelFile& file : files) {
    // By now its name may belong to another file. Advice on the mapping's own descriptor would also apply to
    // page faults, long after loading.
    const std::string mapped = fmt::format("/proc/self/fd/{}", file.descriptor());
    sources_.push_back({std::filesystem::path(file.name()).filename(), open_or_fail(mapped, O_RDONLY)});
    posix_fadvise(sources_.back().file.number(), 0, 0, POSIX_FADV_SEQUENTIAL);
  }
  for (const Weight weight : order) {
    for (const std::span<const std::byte> part : weight->parts()) cut(files, part);
  }
  for (int i = 0; i < kReadingThreads; ++i) threads_.emplace_back([this] { work(); });
}

WeightReader::~WeightReader() { stop(); }

void WeightReader::cut(const ModelFiles& files, std::span<const std::byte> part) {
  const auto offset_in = [&](const ModelFile& file) {
    return reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(file.content().data());
  };
  const auto file = std::ranges::find_if(
      files, [&](const ModelFile& one) { return offset_in(one) < one.content().size(); });
  if (file == files.end() || pieces_of_.contains(part.data())) return;

  const uint64_t most = bytes_per_second_ == 0 ? kMostPieceBytes
                                               : std::clamp(bytes_per_second_ / kPiecesPerSecond,
                                                            kLeastPieceBytes, kMostPieceBytes);
  const size_t first = pieces_.size();
  for (uint64_t done = 0; done < part.size(); done += most) {
    pieces_.push_back(
        {.source = &sources_[file - files.begin()],
         .offset = offset_in(*file) + done,
         .bytes = std::min(most, part.size() - done),
         .bytes_before = pieces_.empty() ? 0 : pieces_.back().bytes_before + pieces_.back().bytes});
  }
  if (pieces_.size() > first) pieces_of_[part.data()] = {first, pieces_.size()};
}

void WeightReader::await(std::span<const Weight> weights) {
  for (const Weight weight : weights) {
    for (const std::span<const std::byte> part : weight->parts()) {
      const auto found = pieces_of_.find(part.data());
      if (found != pieces_of_.end())
        await(std::span(pieces_).first(found->second.end).subspan(found->second.first));
    }
  }
}

void WeightReader::await(std::span<const Piece> pieces) {
  const Clock::time_point start = Clock::now();
  const auto is_read = [&] { return std::ranges::all_of(pieces, &Piece::is_read); };

  std::unique_lock lock(mutex_);
  awaited_bytes_ = std::max(awaited_bytes_, pieces.back().bytes_before + pieces.back().bytes);
  if (std::exchange(is_failure_reported_, false)) {
    failure_.reset();
    next_ = 0;
  }
  if (has_work()) work_changed_.notify_all();
  const auto is_decided = [&] { return is_read() || is_stopped_ || (failure_ && open_reads_ == 0); };
  do {
    if (watcher_) watcher_(std::min(read_bytes_, awaited_bytes_));
  } while (!piece_ended_.wait_for(lock, std::chrono::milliseconds(100), is_decided));
  waiting_time_ += Clock::now() - start;
  if (is_stopped_) fail("Loading has been stopped.");
  if (is_read()) return;
  is_failure_reported_ = true;
  throw Error(*failure_);
}

void WeightReader::stop() {
  const std::scoped_lock lock(mutex_);
  is_stopped_ = true;
  work_changed_.notify_all();
  piece_ended_.notify_all();
}

void WeightReader::watch(std::function<void(uint64_t)> watcher) {
  const std::scoped_lock lock(mutex_);
  watcher_ = std::move(watcher);
}

Seconds WeightReader::waiting_time() const {
  const std::scoped_lock lock(mutex_);
  return waiting_time_;
}

bool WeightReader::has_work() {
  while (next_ < pieces_.size() && pieces_[next_].is_read) ++next_;
  return !failure_ && next_ < pieces_.size() && pieces_[next_].bytes_before <= awaited_bytes_ + lead_bytes_;
}

void WeightReader::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_changed_.wait(lock, [&] { return is_stopped_ || has_work(); });
    if (is_stopped_) return;
    Piece& piece = pieces_[next_++];
    ++open_reads_;
    if (bytes_per_second_ > 0) {
      const Seconds price(static_cast<double>(piece.bytes) / bytes_per_second_);
      paid_until_ = std::max(paid_until_, Clock::now()) + std::chrono::ceil<Clock::duration>(price);
      if (work_changed_.wait_until(lock, Clock::time_point(paid_until_), [&] { return is_stopped_; })) return;
    }

    lock.unlock();
    std::optional<std::string> failure = read(piece);
    lock.lock();
    --open_reads_;
    piece.is_read = !failure;
    if (piece.is_read) read_bytes_ += piece.bytes;
    if (!failure_) failure_ = std::move(failure);
    piece_ended_.notify_all();
  }
}

// Sending to /dev/null reads without copying, so what is cached already costs next to nothing.
std::optional<std::string> WeightReader::read(const Piece& piece) const {
  const auto end = static_cast<off_t>(piece.offset + piece.bytes);
  for (auto offset = static_cast<off_t>(piece.offset); offset < end;) {
    const ssize_t sent = sendfile(sink_.number(), piece.source->file.number(), &offset, end - offset);
    if (sent > 0 || (sent < 0 && errno == EINTR)) continue;
    if (sent < 0 && errno == EINVAL) break;  // This file system cannot send, so page faults must do.
    return fmt::format("cannot read {} at byte {}: {}.", piece.source->name, format_count(offset),
                       sent < 0 ? std::strerror(errno) : "the file has been cut short");
  }
  return std::nullopt;
}

}  // namespace stoker
