#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "execute/tiers/cache_folder.h"

namespace stoker {

struct DiskOptions {
  CacheFolder folder;
  std::string label;                                                     // For people: which model this is.
  std::function<std::optional<Digest>(const std::stop_token&)> binding;  // As hash_binding.
};

// The files of one binding's pages. No fault of the disk is an error: it is logged, and the page is missing.
// One thread may read while another does all the rest.
class DiskTier {
 public:
  // Throws Error if not even one page fits.
  DiskTier(DiskOptions options, uint64_t limit_bytes, size_t page_bytes);

  int capacity() const { return capacity_; }

  // Comes first, and is slow. Brings the folder within its limit, and returns the keys of the pages that it
  // has, least recently used first.
  std::vector<Digest> open(const std::stop_token& stop);

  // The caller keeps to the capacity. The pages of other bindings make way as needed, oldest first.
  bool write(const Digest& key, const std::byte* page);
  bool refresh(const Digest& key);
  bool remove(const Digest& key);

  void read_ahead(const Digest& key) const;
  bool read(const Digest& key, std::byte* page);  // Removes a file that is no good.

  void clear();  // Of all bindings. Throws Error.

 private:
  struct ForeignPage {
    std::filesystem::path path;
    PageFile file;
    bool is_last_of_shelf;
  };

  std::filesystem::path path_of(const Digest& key) const { return shelf_ / page_file_name(key); }
  std::vector<Digest> adopt(const Shelf& shelf);
  void count_use(const Digest& key);
  bool make_room(size_t new_pages);
  bool remove_oldest();
  bool make_shelf() const;
  bool complain(const std::string& what, const std::string& why);  // Returns false.

  DiskOptions options_;
  uint64_t limit_bytes_;
  size_t page_bytes_;
  uint64_t file_length_;
  int capacity_;
  Digest binding_{};
  std::filesystem::path shelf_;  // Empty until it is open, and if it could not be opened.
  std::deque<ForeignPage> foreign_;
  uint64_t foreign_bytes_ = 0;

  std::mutex mutex_;                   // Guards this group.
  std::map<Digest, uint64_t> stored_;  // With the number of the last use.
  uint64_t uses_ = 0;
  std::map<std::string, std::chrono::steady_clock::time_point> quiet_until_;
};

}  // namespace stoker
