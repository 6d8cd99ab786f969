#include "state/tiers/disk_tier.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iterator>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/ids.h"
#include "base/log.h"
#include "base/units.h"
#include "step/tier_sizes.h"

namespace stoker {
namespace {

constexpr std::chrono::seconds kBetweenEqualComplaints{10};

// The cache leaves a tenth of its disk free for other programs, or this much if that is less.
constexpr uint64_t kMostReservedBytes = 2 * kGiB;

constexpr PerKind<const char*> kEntryNames{{"page", "snapshot", "window page"}};
constexpr PerKind<std::array<char, 12>> kMagics{{{{"stoker page"}, {"stoker snap"}, {"stoker wind"}}}};

// The start of each file; the content follows. A file that was not written to its end fails the checksum, so
// there is no need to sync files, or to write them under another name first.
struct EntryHeader {
  EntryHeader() = default;
  EntryHeader(EntryKind kind, const Digest& of_fingerprint, const Digest& of_key,
              std::span<const std::byte> content)
      : magic(kMagics[kind]), content_bytes(content.size()), fingerprint(of_fingerprint), key(of_key) {
    const XXH128_hash_t hash = XXH3_128bits(content.data(), content.size());
    checksum = {hash.low64, hash.high64};
  }
  bool operator==(const EntryHeader&) const = default;

  std::array<char, 12> magic{};
  uint32_t version = kPageFormatVersion;
  uint64_t content_bytes = 0;
  Digest fingerprint{};
  Digest key{};
  std::array<uint64_t, 2> checksum{};
};
static_assert(sizeof(EntryHeader) == 104);

Descriptor create_private(const std::filesystem::path& path) {
  return Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600));
}

Descriptor open_entry(const std::filesystem::path& path) {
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

// Returns why the file is of no use, or nothing if `content` now holds the entry. What follows its first
// `essential` bytes is zeroed unless the file has all of it.
std::optional<std::string> read_entry(const std::filesystem::path& path, EntryKind kind,
                                      const Digest& fingerprint, const Digest& key,
                                      std::span<std::byte> content, size_t essential) {
  const Descriptor file = open_entry(path);
  EntryHeader header;
  const std::array<iovec, 2> parts{{{&header, sizeof header}, {content.data(), content.size()}}};
  const ssize_t length = file.number() < 0 ? -1 : readv(file.number(), parts.data(), parts.size());
  if (length < 0) return std::strerror(errno);
  if (std::cmp_less(length, sizeof header + essential)) return "its file is cut short";
  if (header != EntryHeader(kind, fingerprint, key, content.first(essential)))
    return "its file fails the checksum";
  if (std::cmp_less(length, sizeof header + content.size()))
    std::ranges::fill(content.subspan(essential), std::byte{});
  return std::nullopt;
}

// Records a file's last use. The kernel's own stamps are too coarse to keep the order of pages.
bool stamp(const std::filesystem::path& path) {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  return utimensat(AT_FDCWD, path.c_str(), std::array{now, now}.data(), AT_SYMLINK_NOFOLLOW) == 0;
}

// Labels are not unique. One that could be this model's own is not spared, or its old files would never go.
bool belongs_to_neighbour(const CacheNamespace& space, const DiskOptions& options) {
  if (options.neighbours.empty()) return false;
  std::string label;
  std::getline(std::ifstream(space.path / kNamespaceLabel), label);
  return std::ranges::any_of(options.neighbours, [&](const std::string& start) {
    return label.starts_with(start) && !options.label.starts_with(start);
  });
}

}  // namespace

DiskTier::DiskTier(DiskOptions options, uint64_t limit_bytes, const PerKind<uint64_t>& entry_bytes)
    : options_(std::move(options)), limit_bytes_(limit_bytes), entry_bytes_(entry_bytes) {
  const uint64_t least = total_bytes({{1, 1, 1}}, file_bytes());
  if (limit_bytes < least) {
    fail("--cache-disk is {} bytes, but {} {}. Give a size such as 8GiB.", format_count(limit_bytes),
         entry_bytes[EntryKind::kSnapshot] > 0 ? "the files of one page and one snapshot take"
                                               : "the file of one page takes",
         format_count(least));
  }
  capacities_ = divide_tier(limit_bytes, file_bytes());
}

DiskTier::~DiskTier() {
  if (namespace_.empty()) return;
  const auto lock = ledger().lock();
  ledger().close(namespace_, on_eviction_);
}

// If all attention layers have a window, a window page holds all layers, just as an ordinary page does when
// they share one pool. So it has the same file, and a cache serves the model in either case.
EntryKind DiskTier::stored_as(EntryKind kind) const {
  return kind == EntryKind::kWindowPage && entry_bytes_[EntryKind::kPage] == 0 ? EntryKind::kPage : kind;
}

EntryKind DiskTier::read_as(EntryKind stored) const {
  return stored == stored_as(EntryKind::kWindowPage) ? EntryKind::kWindowPage : stored;
}

uint64_t DiskTier::essential_bytes(EntryKind kind) const {
  return entry_bytes_[kind] - (kind == EntryKind::kPage ? options_.draft_head_bytes : 0);
}

uint64_t DiskTier::file_length(EntryKind kind) const { return sizeof(EntryHeader) + entry_bytes_[kind]; }

PerKind<uint64_t> DiskTier::file_bytes() const {
  PerKind<uint64_t> bytes{};
  for (const EntryKind kind : kEntryKinds) {
    if (entry_bytes_[kind] > 0) bytes[kind] = disk_bytes(file_length(kind));
  }
  return bytes;
}

// How much the folder may grow before its disk runs short. Some network file systems report no size.
uint64_t DiskTier::spare_bytes() const {
  struct statvfs disk{};
  if (statvfs(options_.folder.path().c_str(), &disk) != 0 || disk.f_blocks == 0) return limit_bytes_;
  const uint64_t reserved = std::min<uint64_t>(disk.f_blocks * disk.f_frsize / 10, kMostReservedBytes);
  return saturating_subtract<uint64_t>(disk.f_bavail * disk.f_frsize, reserved);
}

PerKind<DiskContent> DiskTier::open(const std::stop_token& stop, std::function<void()> on_eviction) {
  const std::filesystem::path& folder = options_.folder.path();
  const std::optional<Digest> fingerprint = options_.fingerprint(stop);
  if (!fingerprint) return {};
  const auto lock = ledger().lock();
  std::vector<CacheNamespace> namespaces;
  try {
    namespaces = read_namespaces(folder);
  } catch (const Error& error) {
    log::warning("The disk cache is off: {}", error.what());
    return {};
  }
  fingerprint_ = *fingerprint;
  namespace_ = folder / namespace_name(fingerprint_);
  on_eviction_ = [this, notify = std::move(on_eviction)](const DiskLedger::Entry& entry) {
    {
      const std::scoped_lock own_lock(mutex_);
      evicted_.emplace_back(read_as(entry.first), entry.second);
    }
    notify();
  };
  ledger().take_stock(namespaces,
                      [&](const CacheNamespace& space) { return belongs_to_neighbour(space, options_); });
  ledger().open(namespace_, on_eviction_);
  const auto own = std::ranges::find(namespaces, namespace_, &CacheNamespace::path);
  if (own != namespaces.end()) adopt(*own, stop);

  fit_capacities();
  for (const EntryKind kind : kEntryKinds) keep_newest(kind);
  make_room(0, EntryKind::kPage);
  PerKind<DiskContent> content;
  PerKind<int> found{};
  for (const EntryKind kind : kEntryKinds) {
    std::vector<Digest> keys = stored_keys(kind);
    keys.erase(keys.begin(),
               keys.end() - std::min<ptrdiff_t>(std::ssize(keys), capacity(kind)));  // They would not go.
    found[kind] = static_cast<int>(keys.size());
    content[kind] = {std::move(keys), capacity(kind)};
  }
  log::info("The disk cache in {} has {} of this model, and holds up to {} in {}.", folder.string(),
            describe_entries(found), describe_entries(capacities_),
            format_size(std::min(limit_bytes_, ledger().bytes() + spare_bytes())));
  return content;
}

std::vector<DiskLedger::Entry> DiskTier::take_evicted() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(evicted_, {});
}

void DiskTier::adopt(const CacheNamespace& space, const std::stop_token& stop) {
  for (const EntryFile& file : space.files) {
    if (stop.stop_requested()) return;
    const EntryKind kind = read_as(file.kind);
    if (entry_bytes_[kind] > 0 && (file.length == file_length(kind) || fit_page(file))) {
      ledger().note(namespace_, {file.kind, file.key, file_length(kind), file.last_used});
    } else if (kind != EntryKind::kPage || !split_page(file)) {
      complain("dropped", kind, "its file has the wrong length");
      unlink((namespace_ / entry_file_name(file.kind, file.key)).c_str());
      ledger().forget(namespace_, {file.kind, file.key});
    }
  }
}

// For a page that a server with another draft head has written, or with none. A file that is too long is cut,
// since the limit counts all files alike. False if this is no such file.
bool DiskTier::fit_page(const EntryFile& file) const {
  const uint64_t essential = sizeof(EntryHeader) + essential_bytes(EntryKind::kPage);
  if (file.kind != EntryKind::kPage || entry_bytes_[EntryKind::kWindowPage] > 0) return false;
  if (file.length <= essential) return file.length == essential;
  const Descriptor entry(
      ::open(path_of(file.kind, file.key).c_str(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  return ftruncate(entry.number(), static_cast<off_t>(essential)) == 0;
}

// A server that keeps all layers in one pool writes them to one file. False if this is no such file.
bool DiskTier::split_page(const EntryFile& file) {
  const uint64_t bytes = entry_bytes_[EntryKind::kPage] + entry_bytes_[EntryKind::kWindowPage];
  if (options_.layers.empty() || file.length != sizeof(EntryHeader) + bytes) return false;
  std::vector<std::byte> whole(bytes);
  if (read_entry(path_of(file.kind, file.key), file.kind, fingerprint_, file.key, whole, bytes)) return false;

  PerKind<std::vector<std::byte>> parts;
  std::span<const std::byte> rest = whole;
  for (const auto& [kind, layer_bytes] : options_.layers) {
    std::ranges::copy(rest.first(layer_bytes), std::back_inserter(parts[kind]));
    rest = rest.subspan(layer_bytes);
  }
  return write_file(EntryKind::kPage, file.key, parts[EntryKind::kPage].data()) &&
         write_file(EntryKind::kWindowPage, file.key, parts[EntryKind::kWindowPage].data());
}

// On a disk with less room than the limit, the cache then evicts in its usual order, and no write fails.
void DiskTier::fit_capacities() {
  const uint64_t room = ledger().bytes() + spare_bytes();
  if (room >= limit_bytes_) return;
  log::warning("The disk of {} has room for only {} of the {} that --cache-disk allows.",
               options_.folder.path().string(), format_size(room), format_size(limit_bytes_));
  const PerKind<int> fitting = divide_tier(room, file_bytes());
  for (const EntryKind kind : kEntryKinds) {
    capacities_[kind] = std::min(capacities_[kind], std::max<int>(fitting[kind], stored_keys(kind).size()));
  }
}

// Least recently used first.
std::vector<Digest> DiskTier::stored_keys(EntryKind kind) const {
  if (entry_bytes_[kind] == 0) return {};
  return ledger().keys(namespace_, stored_as(kind));
}

void DiskTier::keep_newest(EntryKind kind) {
  const std::vector<Digest> keys = stored_keys(kind);
  for (ptrdiff_t i = 0; i + capacity(kind) < std::ssize(keys); ++i) remove_file(kind, keys[i]);
}

bool DiskTier::make_room(uint64_t new_bytes, EntryKind kind) {
  const uint64_t limit = std::min(limit_bytes_, ledger().bytes() + spare_bytes());
  while (ledger().bytes() + new_bytes > limit) {
    const std::optional<DiskLedger::Victim> victim = ledger().next_victim();
    if (!victim) return complain("cannot make room for", kind, std::strerror(ENOSPC));
    const std::filesystem::path path =
        victim->space / entry_file_name(victim->entry.first, victim->entry.second);
    if (unlink(path.c_str()) != 0 && errno != ENOENT)
      return complain("cannot make room for", kind, std::strerror(errno));
    if (ledger().note_eviction(*victim)) remove_namespace(victim->space);
  }
  return true;
}

// Also makes the cache folder, which a cleaning job may have removed.
bool DiskTier::make_namespace() const {
  mkdir(options_.folder.path().c_str(), 0700);
  if (mkdir(namespace_.c_str(), 0700) != 0) return errno == EEXIST;
  const std::string line = options_.label + "\n";
  return write_all(create_private(namespace_ / kNamespaceLabel), line.data(), line.size());
}

bool DiskTier::write(EntryKind kind, const Digest& key, const std::byte* content) {
  const auto lock = ledger().lock();
  return !namespace_.empty() && make_room(disk_bytes(file_length(kind)), kind) &&
         write_file(kind, key, content);
}

bool DiskTier::write_file(EntryKind kind, const Digest& key, const std::byte* content) {
  const std::filesystem::path path = path_of(kind, key);
  const EntryHeader header(stored_as(kind), fingerprint_, key, {content, essential_bytes(kind)});
  const auto try_writing = [&] {
    const Descriptor file = create_private(path);
    return file.number() >= 0 && write_all(file, &header, sizeof header) &&
           write_all(file, content, entry_bytes_[kind]);
  };
  if (!try_writing() && (errno != ENOENT || !make_namespace() || !try_writing())) {
    complain("cannot write", kind, std::strerror(errno));
    remove_file(kind, key);
    return false;
  }
  stamp(path);
  ledger().note_use(namespace_, {stored_as(kind), key}, file_length(kind));
  return true;
}

// Only a missing file is a failure: on a read-only disk the stamp fails, but the entry is still there.
bool DiskTier::refresh(EntryKind kind, const Digest& key) {
  if (namespace_.empty()) return false;
  const auto lock = ledger().lock();
  if (!stamp(path_of(kind, key)) && errno == ENOENT) return lose("has lost", kind, key, "its file is gone");
  ledger().note_use(namespace_, {stored_as(kind), key}, file_length(kind));
  return true;
}

bool DiskTier::remove(EntryKind kind, const Digest& key) {
  const auto lock = ledger().lock();
  return !namespace_.empty() && remove_file(kind, key);
}

bool DiskTier::remove_file(EntryKind kind, const Digest& key) {
  if (unlink(path_of(kind, key).c_str()) != 0 && errno != ENOENT) return false;
  ledger().forget(namespace_, {stored_as(kind), key});
  return true;
}

// A file that has just made way for another is no fault.
bool DiskTier::lose(const std::string& what, EntryKind kind, const Digest& key, const std::string& why) {
  if (!ledger().contains(namespace_, {stored_as(kind), key})) return false;
  remove_file(kind, key);
  return complain(what, kind, why);
}

void DiskTier::read_ahead(EntryKind kind, const Digest& key) const {
  if (!namespace_.empty()) posix_fadvise(open_entry(path_of(kind, key)).number(), 0, 0, POSIX_FADV_WILLNEED);
}

bool DiskTier::read(EntryKind kind, const Digest& key, std::byte* content) {
  if (namespace_.empty()) return false;
  const std::optional<std::string> fault = read_entry(path_of(kind, key), stored_as(kind), fingerprint_, key,
                                                      {content, entry_bytes_[kind]}, essential_bytes(kind));
  if (!fault) return true;
  const auto lock = ledger().lock();
  return lose("dropped", kind, key, *fault);
}

void DiskTier::clear(TenantId tenant) const { options_.folder.clear(tenant); }

bool DiskTier::complain(const std::string& what, EntryKind kind, const std::string& why) {
  const std::string message = fmt::format("The disk cache in {} {} a {}: {}.",
                                          options_.folder.path().string(), what, kEntryNames[kind], why);
  const auto now = std::chrono::steady_clock::now();
  const std::scoped_lock lock(mutex_);
  if (auto& quiet_until = quiet_until_[message]; now >= quiet_until) {
    quiet_until = now + kBetweenEqualComplaints;
    log::warning("{} What is missing will be computed again.", message);
  }
  return false;
}

}  // namespace stoker
