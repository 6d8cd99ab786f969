#include "host/resources.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <sched.h>

#include "base/error.h"
#include "base/units.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

// Nothing for a missing file, and for "max" and -1, which both mean that there is no limit.
std::optional<uint64_t> read_number(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = -1;
  for (int i = 0; i <= index; ++i) file >> number;
  if (!file || number < 0) return std::nullopt;
  return number;
}

// The number after the key that starts a line.
std::optional<uint64_t> read_entry(const fs::path& path, std::string_view wanted) {
  std::ifstream file(path);
  for (std::string key; file >> key;) {
    if (uint64_t number = 0; key == wanted && file >> number) return number;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return std::nullopt;
}

// The folders of this process's cgroup and of its ancestors, whose limits all apply, in both versions of
// cgroups. A container sees its own group at the top, so the deeper folders need not exist.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller));
    for (const fs::path& name : fs::path(group).relative_path()) folders.push_back(folders.back() / name);
  }
  return folders;
}

// Rounded down: threads that outrun the quota are stopped for the rest of each period, and all wait for them.
std::optional<uint64_t> quota_in_cores(const fs::path& folder) {
  const bool unified = fs::exists(folder / "cpu.max");
  const auto quota = read_number(folder / (unified ? "cpu.max" : "cpu.cfs_quota_us"));
  const auto period =
      unified ? read_number(folder / "cpu.max", 1) : read_number(folder / "cpu.cfs_period_us");
  if (!quota || !period || *period == 0) return std::nullopt;
  return *quota / *period;
}

uint64_t physical_cores_in_affinity(const fs::path& root) {
  constexpr int kMostCpus = 8192;  // The kernel's largest configuration.
  std::vector<cpu_set_t> mask(kMostCpus / CPU_SETSIZE);
  const size_t mask_bytes = mask.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, mask_bytes, mask.data()) != 0) return 1;

  std::set<uint64_t> first_siblings;
  for (int cpu = 0; cpu < kMostCpus; ++cpu) {
    if (!CPU_ISSET_S(cpu, mask_bytes, mask.data())) continue;
    const auto siblings =
        root / fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
    first_siblings.insert(read_number(siblings).value_or(cpu));
  }
  return first_siblings.size();
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};

// Past memory.high nothing is killed, but the group is throttled and swapped until it is of no use.
constexpr MemoryFiles kMemoryFiles[] = {{"memory.max", "memory.current", ""},
                                        {"memory.high", "memory.current", ""},
                                        {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}};

void apply_cgroup_limit(const fs::path& folder, const MemoryFiles& files, Ram& ram) {
  const auto limit = read_number(folder / files.limit);
  if (!limit) return;
  uint64_t used = read_number(folder / files.usage).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"}) {
    used -= std::min(used,
                     read_entry(folder / "memory.stat", std::string(files.stat_prefix) + cache).value_or(0));
  }
  ram.total = std::min(ram.total, *limit);
  ram.available = std::min(ram.available, *limit - std::min(*limit, used));
}

}  // namespace

int usable_threads(const fs::path& root) {
  uint64_t threads = physical_cores_in_affinity(root);
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    threads = std::min(threads, quota_in_cores(folder).value_or(threads));
  }
  return std::max(1, static_cast<int>(threads));
}

Ram read_ram(const fs::path& root) {
  const fs::path meminfo = root / "proc/meminfo";
  const auto total = read_entry(meminfo, "MemTotal:");
  if (!total) fail("cannot read the size of RAM from {}. Mount /proc.", meminfo.string());
  Ram ram{.total = *total * kKiB,
          .available = read_entry(meminfo, "MemAvailable:").value_or(*total) * kKiB,
          .host_total = *total * kKiB,
          .own_shared = read_entry(root / "proc/self/status", "RssShmem:").value_or(0) * kKiB};
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) apply_cgroup_limit(folder, files, ram);
  }
  return ram;
}

}  // namespace stoker
