#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "base/sha256.h"
#include "base/tenant.h"
#include "step/mover.h"

// The folder of --cache-dir. Each fingerprint (weights, settings, device) has a namespace in it, with a file
// for each page and snapshot. Files with other names, and links, are never touched.
//
//   stoker-kv1-<32 hex digits of the fingerprint>/about.txt
//   stoker-kv1-<32 hex digits of the fingerprint>/<64 hex digits of the key>.kv
//   stoker-kv1-<32 hex digits of the fingerprint>/<64 hex digits of the key>.state
//   stoker-kv1-<32 hex digits of the fingerprint>/<64 hex digits of the key>.window
namespace stoker {

constexpr uint32_t kPageFormatVersion = 1;
constexpr const char* kNamespaceLabel = "about.txt";

std::string namespace_name(const Digest& fingerprint);
std::string entry_file_name(EntryKind kind, const Digest& key);

// "1,024 tokens", or "1,024 tokens and 3 snapshots".
std::string describe_entries(const PerKind<int>& entries);

// What a file of this length counts against --cache-disk: whole blocks.
uint64_t disk_bytes(uint64_t length);

struct EntryFile {
  using Time = std::chrono::sys_time<std::chrono::nanoseconds>;

  EntryKind kind;
  Digest key;
  uint64_t length;
  Time last_used;
};

struct CacheNamespace {
  std::filesystem::path path;
  std::vector<EntryFile> files;  // Least recently used first.
};

// In the order of their names. Throws Error if the folder cannot be read.
std::vector<CacheNamespace> read_namespaces(const std::filesystem::path& folder);

class DiskLedger;

// A folder that no other Stoker changes while this, or a copy of it, lives.
class CacheFolder {
 public:
  // Makes the folder if it is missing. Throws Error, also if another process has it.
  explicit CacheFolder(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  DiskLedger& ledger() const { return *ledger_; }  // The same for all copies.

  // Removes a tenant's files and the namespaces that become empty, and returns what was removed. Throws Error
  // if a file stays, after trying all.
  std::vector<CacheNamespace> clear(TenantId tenant = kSoleTenant) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const Descriptor> lock_;
  std::shared_ptr<DiskLedger> ledger_;
};

// Removes the folder of a namespace that has no entries left, unless it holds files that are not Stoker's.
void remove_namespace(const std::filesystem::path& space);

}  // namespace stoker
