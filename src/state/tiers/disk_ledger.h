#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "state/tiers/cache_folder.h"

namespace stoker {

// Knows the files in a cache folder, and which is the next to make way. All models of a server share it, and
// so share --cache-disk. It touches no file itself.
class DiskLedger {
 public:
  using Path = std::filesystem::path;  // Of a namespace.
  using Entry = std::pair<EntryKind, Digest>;
  using OnEviction = std::function<void(const Entry&)>;

  struct Victim {
    Path space;
    Entry entry;
  };

  // Held for every other call, and for the changes to the folder that the calls record.
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  // Replaces what is known of the namespaces that nobody has open. `is_served` says whether one may belong to
  // another model of this server. Once it has said no, that stays.
  void take_stock(std::span<const CacheNamespace> found,
                  const std::function<bool(const CacheNamespace&)>& is_served);

  // `on_eviction` must outlive the time between the two.
  void open(const Path& space, const OnEviction& on_eviction);
  void close(const Path& space, const OnEviction& on_eviction);

  void note(const Path& space, const EntryFile& file);
  void note_use(const Path& space, const Entry& entry,
                uint64_t length);  // It becomes the most recently used.
  void forget(const Path& space, const Entry& entry);
  void forget_all(TenantId owner);

  uint64_t bytes() const;
  bool contains(const Path& space, const Entry& entry) const;
  std::vector<Digest> keys(const Path& space, EntryKind kind) const;  // Least recently used first.

  // Files that no model of this server uses go first, by age. Then the model that holds the most gives up its
  // oldest, so that none can push out another that holds less.
  std::optional<Victim> next_victim() const;

  // Once its file is gone. Returns whether its namespace is now of no use to anyone.
  bool note_eviction(const Victim& victim);

 private:
  using ByAge = std::multimap<EntryFile::Time, Entry>;

  struct File {
    ByAge::iterator place;
    uint64_t bytes;
  };

  struct Space {
    std::map<Entry, File> files;
    ByAge by_age;
    uint64_t bytes = 0;
    bool is_served = true;
    bool has_been_open = false;
    std::vector<const OnEviction*> users;
  };

  std::mutex mutex_;
  std::map<Path, Space> spaces_;
};

}  // namespace stoker
