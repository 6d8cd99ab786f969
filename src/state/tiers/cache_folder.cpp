#include "state/tiers/cache_folder.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <optional>
#include <string_view>
#include <utility>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"
#include "state/prefix_keys.h"
#include "state/tiers/disk_ledger.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kNamespacePrefix = "stoker-kv";
constexpr size_t kNamespaceDigits = 32;
constexpr PerKind<std::string_view> kSuffixes{{".kv", ".state", ".window"}};

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// Accepts the names of every format version.
bool is_namespace_name(std::string_view name) {
  if (!name.starts_with(kNamespacePrefix)) return false;
  const size_t dash = name.find_first_not_of("0123456789", kNamespacePrefix.size());
  return dash != std::string_view::npos && name[dash] == '-' &&
         is_hex(name.substr(dash + 1), kNamespaceDigits);
}

std::optional<Digest> key_of(std::string_view name, EntryKind kind) {
  Digest key;
  if (!name.ends_with(kSuffixes[kind])) return std::nullopt;
  name.remove_suffix(kSuffixes[kind].size());
  if (!is_hex(name, 2 * key.size())) return std::nullopt;
  for (size_t i = 0; i < key.size(); ++i) std::from_chars(&name[2 * i], &name[2 * i] + 2, key[i], 16);
  return key;
}

// A running server may remove files meanwhile.
CacheNamespace read_namespace(const fs::path& path) {
  CacheNamespace space{path};
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
    const std::string name = entry.path().filename();
    const auto kind =
        std::ranges::find_if(kEntryKinds, [&](EntryKind each) { return name.ends_with(kSuffixes[each]); });
    const std::optional<Digest> key = kind == kEntryKinds.end() ? std::nullopt : key_of(name, *kind);
    struct stat facts{};
    if (!key || lstat(entry.path().c_str(), &facts) != 0 || !S_ISREG(facts.st_mode)) continue;
    const auto since_1970 =
        std::chrono::seconds(facts.st_mtim.tv_sec) + std::chrono::nanoseconds(facts.st_mtim.tv_nsec);
    space.files.push_back({*kind, *key, static_cast<uint64_t>(facts.st_size), EntryFile::Time(since_1970)});
  }
  std::ranges::sort(space.files, {}, &EntryFile::last_used);
  return space;
}

Descriptor lock_folder(const fs::path& path) {
  std::error_code error;
  if (fs::create_directories(path, error)) fs::permissions(path, fs::perms::owner_all, error);
  Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.number() < 0) {
    fail("cannot use {} as the cache folder: {}.", path.string(),
         error ? error.message() : std::strerror(errno));
  }
  if (flock(folder.number(), LOCK_EX | LOCK_NB) == 0) return folder;
  if (errno != EWOULDBLOCK) fail("cannot lock the cache folder {}: {}.", path.string(), std::strerror(errno));
  fail(
      "The cache folder {} is in use by another Stoker process. Give each server a --cache-dir of its own; "
      "POST /reset_prefix_cache empties that of a running one.",
      path.string());
}

}  // namespace

std::string namespace_name(const Digest& fingerprint) {
  return fmt::format("{}{}-{}", kNamespacePrefix, kPageFormatVersion,
                     to_hex(fingerprint).substr(0, kNamespaceDigits));
}

std::string entry_file_name(EntryKind kind, const Digest& key) { return to_hex(key).append(kSuffixes[kind]); }

std::string describe_entries(const PerKind<int>& entries) {
  const uint64_t pages = std::max(entries[EntryKind::kPage], entries[EntryKind::kWindowPage]);
  const int snapshots = entries[EntryKind::kSnapshot];
  std::string tokens = fmt::format("{} tokens", format_count(pages * kPageTokens));
  if (snapshots == 0) return tokens;
  return fmt::format("{} and {} snapshot{}", tokens, format_count(snapshots), snapshots == 1 ? "" : "s");
}

uint64_t disk_bytes(uint64_t length) { return round_up(length, 4096); }

std::vector<CacheNamespace> read_namespaces(const fs::path& folder) try {
  std::vector<CacheNamespace> namespaces;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (is_namespace_name(entry.path().filename().native()) && fs::is_directory(entry.symlink_status())) {
      namespaces.push_back(read_namespace(entry.path()));
    }
  }
  std::ranges::sort(namespaces, {}, &CacheNamespace::path);
  return namespaces;
} catch (const fs::filesystem_error& error) {
  fail("cannot read {}: {}.", (error.path1().empty() ? folder : error.path1()).string(),
       error.code().message());
}

CacheFolder::CacheFolder(fs::path path)
    : path_(std::move(path)),
      lock_(std::make_shared<Descriptor>(lock_folder(path_))),
      ledger_(std::make_shared<DiskLedger>()) {}

std::vector<CacheNamespace> CacheFolder::clear(TenantId tenant) const {
  const auto lock = ledger_->lock();
  std::error_code ignored;
  std::vector<CacheNamespace> namespaces;
  if (fs::status(path_, ignored).type() != fs::file_type::not_found) namespaces = read_namespaces(path_);
  std::string failure;
  const auto is_anothers = [&](const EntryFile& file) { return !owns_entry(tenant, file.key); };
  for (CacheNamespace& space : namespaces) {
    bool is_empty = std::erase_if(space.files, is_anothers) == 0;
    for (const EntryFile& file : space.files) {
      if (unlink((space.path / entry_file_name(file.kind, file.key)).c_str()) == 0 || errno == ENOENT)
        continue;
      is_empty = false;
      failure = fmt::format("cannot remove the pages in {}: {}.", space.path.string(), std::strerror(errno));
    }
    if (is_empty) remove_namespace(space.path);
  }
  if (!failure.empty()) throw Error(failure);
  ledger_->forget_all(tenant);
  return namespaces;
}

void remove_namespace(const fs::path& space) {
  unlink((space / kNamespaceLabel).c_str());
  rmdir(space.c_str());
}

}  // namespace stoker
