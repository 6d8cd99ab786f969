#include "hub/cached_repository.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>

#include <fmt/core.h>

namespace stoker {
namespace {

namespace fs = std::filesystem;

// Other processes see the old file or the new one, never a gap.
template <typename Make>
void replace_atomically(const fs::path& path, const Make& make) {
  fs::create_directories(path.parent_path());
  const fs::path temporary = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device{}());
  make(temporary);
  fs::rename(temporary, path);
}

}  // namespace

CachedRepository::CachedRepository(const fs::path& cache, std::string repository) {
  const std::string name = "models--" + repository.replace(repository.find('/'), 1, "--");
  folder_ = cache / name;
  locks_ = cache / ".locks" / name;
}

std::vector<std::string> CachedRepository::commits() const {
  std::vector<std::string> commits;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder_ / "snapshots", absent)) {
    if (entry.is_directory()) commits.push_back(entry.path().filename());
  }
  const std::string main = main_commit();
  std::ranges::sort(commits, std::greater{}, [&](const std::string& commit) {
    return std::pair(commit == main, fs::last_write_time(snapshot(commit)));
  });
  return commits;
}

std::set<std::string> CachedRepository::files(const std::string& commit) const {
  std::set<std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(snapshot(commit))) {
    if (entry.is_regular_file()) files.insert(entry.path().lexically_relative(snapshot(commit)));
  }
  return files;
}

void CachedRepository::link(const std::string& commit, const std::string& file,
                            const std::string& etag) const {
  const fs::path path = snapshot(commit) / file;
  const fs::path target = blob(etag).lexically_relative(path.parent_path());
  replace_atomically(path, [&](const fs::path& temporary) { fs::create_symlink(target, temporary); });
}

void CachedRepository::set_main(const std::string& commit) const {
  if (main_commit() == commit) return;  // A cache that is up to date may be read-only.
  replace_atomically(folder_ / "refs/main", [&](const fs::path& temporary) {
    if (!(std::ofstream(temporary) << commit << std::flush)) {
      throw fs::filesystem_error("cannot write", temporary, {errno, std::generic_category()});
    }
  });
}

std::string CachedRepository::main_commit() const {
  std::string commit;
  std::ifstream(folder_ / "refs/main") >> commit;
  return commit;
}

}  // namespace stoker
