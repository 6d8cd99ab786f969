#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

namespace stoker {

// One repository in huggingface_hub's cache:
//
//   models--ORG--NAME/blobs/ETAG                content
//   models--ORG--NAME/snapshots/COMMIT/FILE     links to blobs
//   models--ORG--NAME/refs/main                 a commit
//   .locks/models--ORG--NAME/ETAG.lock          held by whoever downloads that blob
//
// Methods may throw std::filesystem::filesystem_error.
class CachedRepository {
 public:
  CachedRepository(const std::filesystem::path& cache, std::string repository);

  std::filesystem::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  std::filesystem::path lock(const std::string& etag) const { return locks_ / (etag + ".lock"); }
  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  std::vector<std::string> commits() const;  // The main branch's first, then the latest first.
  std::set<std::string> files(const std::string& commit) const;

  void link(const std::string& commit, const std::string& file, const std::string& etag) const;
  void set_main(const std::string& commit) const;

 private:
  std::string main_commit() const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace stoker
