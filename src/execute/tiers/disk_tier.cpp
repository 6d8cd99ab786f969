#include "execute/tiers/disk_tier.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <limits>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/ids.h"
#include "base/log.h"
#include "base/units.h"

namespace stoker {
namespace {

constexpr std::chrono::seconds kBetweenEqualComplaints{10};

// The page follows. A file that was not written to its end fails the checks, so none is renamed or synced.
struct PageHeader {
  PageHeader() = default;
  PageHeader(const Digest& of_binding, const Digest& of_key, const std::byte* page, size_t bytes)
      : page_bytes(bytes), binding(of_binding), key(of_key) {
    const XXH128_hash_t hash = XXH3_128bits(page, bytes);
    checksum = {hash.low64, hash.high64};
  }
  bool operator==(const PageHeader&) const = default;

  std::array<char, 12> magic{"stoker page"};
  uint32_t version = kPageFormatVersion;
  uint64_t page_bytes = 0;
  Digest binding{};
  Digest key{};
  std::array<uint64_t, 2> checksum{};
};
static_assert(sizeof(PageHeader) == 104);

Descriptor create_private(const std::filesystem::path& path) {
  return Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600));
}

Descriptor open_page(const std::filesystem::path& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
}

bool write_all(const Descriptor& file, const void* data, size_t bytes) {
  for (const auto* next = static_cast<const std::byte*>(data); bytes > 0;) {
    const ssize_t written = ::write(file.number(), next, bytes);
    if (written < 0) return false;
    next += written;
    bytes -= written;
  }
  return true;
}

// The kernel's own stamps are too coarse to keep the order of pages.
bool stamp(const std::filesystem::path& path) {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  return utimensat(AT_FDCWD, path.c_str(), std::array{now, now}.data(), AT_SYMLINK_NOFOLLOW) == 0;
}

}  // namespace

DiskTier::DiskTier(DiskOptions options, uint64_t limit_bytes, size_t page_bytes)
    : options_(std::move(options)),
      limit_bytes_(limit_bytes),
      page_bytes_(page_bytes),
      file_length_(sizeof(PageHeader) + page_bytes),
      capacity_(static_cast<int>(
          std::min<uint64_t>(limit_bytes / disk_bytes(file_length_), std::numeric_limits<PageId>::max()))) {
  if (capacity_ > 0) return;
  fail("--cache-disk is {} bytes, but the file of one page takes {}. Give a size such as 8GiB.",
       format_count(limit_bytes), format_count(disk_bytes(file_length_)));
}

std::vector<Digest> DiskTier::open(const std::stop_token& stop) {
  const std::filesystem::path& folder = options_.folder.path();
  const std::optional<Digest> binding = options_.binding(stop);
  if (!binding) return {};
  std::vector<Shelf> shelves;
  try {
    shelves = read_shelves(folder);
  } catch (const Error& error) {
    log::warning("The disk cache is off: {}", error.what());
    return {};
  }
  binding_ = *binding;
  shelf_ = folder / shelf_name(binding_);

  std::vector<Digest> keys;
  for (const Shelf& shelf : shelves) {
    if (shelf.path == shelf_) {
      keys = adopt(shelf);
      continue;
    }
    for (const PageFile& page : shelf.pages) {
      foreign_.push_back({shelf.path / page_file_name(page.key), page, &page == &shelf.pages.back()});
      foreign_bytes_ += disk_bytes(page.length);
    }
  }
  std::ranges::stable_sort(foreign_, {}, [](const ForeignPage& page) { return page.file.last_used; });
  make_room(0);
  log::info("The disk cache in {} has {} tokens of this model, and holds up to {} in {}.", folder.string(),
            format_count(keys.size() * kPageTokens), format_count(uint64_t{kPageTokens} * capacity_),
            format_size(limit_bytes_));
  return keys;
}

std::vector<Digest> DiskTier::adopt(const Shelf& shelf) {
  auto whole = std::ranges::count(shelf.pages, file_length_, &PageFile::length);
  std::vector<Digest> keys;
  for (const PageFile& page : shelf.pages) {
    if (page.length != file_length_) {
      complain("dropped a page", "its file has the wrong length");
      remove(page.key);
    } else if (whole-- > capacity_) {
      remove(page.key);
    } else {
      keys.push_back(page.key);
      count_use(page.key);
    }
  }
  return keys;
}

void DiskTier::count_use(const Digest& key) {
  const std::scoped_lock lock(mutex_);
  stored_[key] = ++uses_;
}

bool DiskTier::make_room(size_t new_pages) {
  const auto own_bytes = [&] {
    const std::scoped_lock lock(mutex_);
    return (stored_.size() + new_pages) * disk_bytes(file_length_);
  };
  while (own_bytes() + foreign_bytes_ > limit_bytes_) {
    if (!remove_oldest()) return complain("cannot remove an old page", std::strerror(errno));
  }
  return true;
}

bool DiskTier::remove_oldest() {
  if (foreign_.empty()) {  // Only after a fault has left a file that the caller no longer counts.
    std::unique_lock lock(mutex_);
    const auto oldest = std::ranges::min_element(stored_, {}, [](const auto& use) { return use.second; });
    if (oldest == stored_.end()) return true;
    const Digest key = oldest->first;
    lock.unlock();
    return remove(key);
  }
  const ForeignPage& page = foreign_.front();
  if (unlink(page.path.c_str()) != 0 && errno != ENOENT) return false;
  if (page.is_last_of_shelf) remove_shelf(page.path.parent_path());
  foreign_bytes_ -= disk_bytes(page.file.length);
  foreign_.pop_front();
  return true;
}

// Also the folder, which a cleaning job may have removed.
bool DiskTier::make_shelf() const {
  mkdir(options_.folder.path().c_str(), 0700);
  if (mkdir(shelf_.c_str(), 0700) != 0) return errno == EEXIST;
  const std::string line = options_.label + "\n";
  return write_all(create_private(shelf_ / kShelfLabel), line.data(), line.size());
}

bool DiskTier::write(const Digest& key, const std::byte* page) {
  if (shelf_.empty() || !make_room(1)) return false;
  const std::filesystem::path path = path_of(key);
  const PageHeader header(binding_, key, page, page_bytes_);
  const auto write_file = [&] {
    const Descriptor file = create_private(path);
    return file.number() >= 0 && write_all(file, &header, sizeof header) &&
           write_all(file, page, page_bytes_);
  };
  if (!write_file() && (errno != ENOENT || !make_shelf() || !write_file())) {
    complain("cannot write a page", std::strerror(errno));
    remove(key);
    return false;
  }
  stamp(path);
  count_use(key);
  return true;
}

// A read-only disk still has the page.
bool DiskTier::refresh(const Digest& key) {
  if (shelf_.empty()) return false;
  if (!stamp(path_of(key)) && errno == ENOENT) {
    remove(key);
    return complain("has lost a page", "its file is gone");
  }
  count_use(key);
  return true;
}

bool DiskTier::remove(const Digest& key) {
  if (shelf_.empty() || (unlink(path_of(key).c_str()) != 0 && errno != ENOENT)) return false;
  const std::scoped_lock lock(mutex_);
  stored_.erase(key);
  return true;
}

void DiskTier::read_ahead(const Digest& key) const {
  if (!shelf_.empty()) posix_fadvise(open_page(path_of(key)).number(), 0, 0, POSIX_FADV_WILLNEED);
}

bool DiskTier::read(const Digest& key, std::byte* page) {
  if (shelf_.empty()) return false;
  const Descriptor file = open_page(path_of(key));
  PageHeader header;
  const std::array<iovec, 2> parts{{{&header, sizeof header}, {page, page_bytes_}}};
  const ssize_t length = file.number() < 0 ? -1 : readv(file.number(), parts.data(), parts.size());
  if (length < 0) {
    complain("cannot read a page", std::strerror(errno));
  } else if (std::cmp_less(length, file_length_)) {
    complain("dropped a page", "its file is cut short");
  } else if (header != PageHeader(binding_, key, page, page_bytes_)) {
    complain("dropped a page", "its file fails the checksum");
  } else {
    return true;
  }
  remove(key);
  return false;
}

void DiskTier::clear() {
  options_.folder.clear();
  foreign_.clear();
  foreign_bytes_ = 0;
  const std::scoped_lock lock(mutex_);
  stored_.clear();
}

bool DiskTier::complain(const std::string& what, const std::string& why) {
  const std::string message =
      fmt::format("The disk cache in {} {}: {}.", options_.folder.path().string(), what, why);
  const auto now = std::chrono::steady_clock::now();
  const std::scoped_lock lock(mutex_);
  if (auto& quiet_until = quiet_until_[message]; now >= quiet_until) {
    quiet_until = now + kBetweenEqualComplaints;
    log::warning("{} What is missing will be computed again.", message);
  }
  return false;
}

}  // namespace stoker
