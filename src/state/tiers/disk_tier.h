#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "state/tiers/cache_folder.h"
#include "state/tiers/disk_ledger.h"
#include "step/mover.h"

namespace stoker {

// One layer's part of a page that holds all layers.
struct LayerPart {
  EntryKind kind;  // kPage or kWindowPage.
  uint64_t bytes;
};

struct DiskOptions {
  CacheFolder folder;
  std::string label;  // For people: which model this is.
  std::function<std::optional<Digest>(const std::stop_token&)> fingerprint;  // As hash_fingerprint.
  // In the model's order. With them, a file that holds the layers of both kinds of page is split in two.
  std::vector<LayerPart> layers;
  // The draft head's part, at the end of each page. It can change speed but never text, so a file need not
  // have it, and it is not under the checksum. That way one cache serves with and without the head.
  uint64_t draft_head_bytes = 0;
  // How the labels of the server's other models begin. Their files are not the first to make way.
  std::vector<std::string> neighbours;
};

// The files of one fingerprint's entries. No fault of the disk is an error: it is logged, and the entry is
// missing. One thread may read while another does all the rest.
class DiskTier {
 public:
  // Throws Error if not even one entry of each kind fits in the limit.
  DiskTier(DiskOptions options, uint64_t limit_bytes, const PerKind<uint64_t>& entry_bytes);
  DiskTier(const DiskTier&) = delete;
  DiskTier& operator=(const DiskTier&) = delete;
  ~DiskTier();

  int capacity(EntryKind kind) const { return capacities_[kind]; }  // `open` may lower it.

  // Call this before all else; it is slow. Brings the folder within its limit, and says what it holds.
  // `on_eviction` is called on any thread when there is something for `take_evicted`.
  PerKind<DiskContent> open(const std::stop_token& stop, std::function<void()> on_eviction = [] {});

  // The entries whose files have made way for others since the last call. Safe from any thread.
  std::vector<DiskLedger::Entry> take_evicted();

  // The caller keeps to the capacities. Where the folder is full all the same, files make way as DiskLedger
  // says. The folder never grows into the last of the free space on its disk.
  bool write(EntryKind kind, const Digest& key, const std::byte* content);
  bool refresh(EntryKind kind, const Digest& key);
  bool remove(EntryKind kind, const Digest& key);

  void read_ahead(EntryKind kind, const Digest& key) const;
  bool read(EntryKind kind, const Digest& key, std::byte* content);  // Removes a file that is damaged.

  void clear(TenantId tenant) const;  // Its entries, of all fingerprints. Throws Error.

 private:
  DiskLedger& ledger() const { return options_.folder.ledger(); }
  EntryKind read_as(EntryKind stored) const;
  EntryKind stored_as(EntryKind kind) const;
  std::filesystem::path path_of(EntryKind kind, const Digest& key) const {
    return namespace_ / entry_file_name(stored_as(kind), key);
  }
  uint64_t essential_bytes(EntryKind kind) const;
  uint64_t file_length(EntryKind kind) const;
  PerKind<uint64_t> file_bytes() const;
  uint64_t spare_bytes() const;

  // This group needs the ledger's lock.
  void adopt(const CacheNamespace& space, const std::stop_token& stop);
  bool split_page(const EntryFile& file);
  bool fit_page(const EntryFile& file) const;
  void fit_capacities();
  std::vector<Digest> stored_keys(EntryKind kind) const;
  void keep_newest(EntryKind kind);
  bool write_file(EntryKind kind, const Digest& key, const std::byte* content);
  bool remove_file(EntryKind kind, const Digest& key);
  bool lose(const std::string& what, EntryKind kind, const Digest& key,
            const std::string& why);  // Returns false.
  bool make_room(uint64_t new_bytes, EntryKind kind);

  bool make_namespace() const;
  bool complain(const std::string& what, EntryKind kind, const std::string& why);  // Returns false.

  DiskOptions options_;
  uint64_t limit_bytes_;
  PerKind<uint64_t> entry_bytes_;
  PerKind<int> capacities_{};
  Digest fingerprint_{};
  std::filesystem::path namespace_;  // Empty until it is open, and if it could not be opened.
  DiskLedger::OnEviction on_eviction_;

  std::mutex mutex_;  // Guards this group.
  std::vector<DiskLedger::Entry> evicted_;
  std::map<std::string, std::chrono::steady_clock::time_point> quiet_until_;
};

}  // namespace stoker
