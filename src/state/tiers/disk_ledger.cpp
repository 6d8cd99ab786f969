#include "state/tiers/disk_ledger.h"

#include <algorithm>
#include <chrono>

#include "state/prefix_keys.h"

namespace stoker {

void DiskLedger::take_stock(std::span<const CacheNamespace> found,
                            const std::function<bool(const CacheNamespace&)>& is_served) {
  for (auto& [path, space] : spaces_) {
    if (space.users.empty()) space = {.is_served = space.is_served, .has_been_open = space.has_been_open};
  }
  for (const CacheNamespace& listed : found) {
    Space& space = spaces_[listed.path];
    if (!space.users.empty()) continue;
    space.is_served = space.has_been_open || (space.is_served && is_served(listed));
    for (const EntryFile& file : listed.files) note(listed.path, file);
  }
}

void DiskLedger::open(const Path& space, const OnEviction& on_eviction) {
  Space& opened = spaces_[space];
  opened.is_served = opened.has_been_open = true;
  opened.users.push_back(&on_eviction);
}

void DiskLedger::close(const Path& space, const OnEviction& on_eviction) {
  std::erase(spaces_.at(space).users, &on_eviction);
}

void DiskLedger::note(const Path& space, const EntryFile& file) {
  const Entry entry{file.kind, file.key};
  forget(space, entry);
  Space& own = spaces_.at(space);
  own.files.emplace(entry, File{own.by_age.emplace(file.last_used, entry), disk_bytes(file.length)});
  own.bytes += disk_bytes(file.length);
}

// The clock may have been set back.
void DiskLedger::note_use(const Path& space, const Entry& entry, uint64_t length) {
  const ByAge& by_age = spaces_.at(space).by_age;
  EntryFile::Time now = std::chrono::system_clock::now();
  if (!by_age.empty()) now = std::max(now, by_age.rbegin()->first);
  note(space, {entry.first, entry.second, length, now});
}

void DiskLedger::forget(const Path& space, const Entry& entry) {
  Space& own = spaces_.at(space);
  const auto file = own.files.find(entry);
  if (file == own.files.end()) return;
  own.bytes -= file->second.bytes;
  own.by_age.erase(file->second.place);
  own.files.erase(file);
}

void DiskLedger::forget_all(TenantId owner) {
  for (const auto& [path, space] : spaces_) {
    for (auto file = space.files.begin(); file != space.files.end();) {
      const Entry entry = (file++)->first;
      if (owns_entry(owner, entry.second)) forget(path, entry);
    }
  }
}

uint64_t DiskLedger::bytes() const {
  uint64_t sum = 0;
  for (const auto& [path, space] : spaces_) sum += space.bytes;
  return sum;
}

bool DiskLedger::contains(const Path& space, const Entry& entry) const {
  return spaces_.at(space).files.contains(entry);
}

std::vector<Digest> DiskLedger::keys(const Path& space, EntryKind kind) const {
  std::vector<Digest> of_kind;
  for (const auto& [time, entry] : spaces_.at(space).by_age) {
    if (entry.first == kind) of_kind.push_back(entry.second);
  }
  return of_kind;
}

std::optional<DiskLedger::Victim> DiskLedger::next_victim() const {
  const auto goes_before = [](const Space& one, const Space& other) {
    if (one.is_served != other.is_served) return other.is_served;
    return one.is_served ? one.bytes > other.bytes : one.by_age.begin()->first < other.by_age.begin()->first;
  };
  const std::pair<const Path, Space>* first = nullptr;
  for (const auto& each : spaces_) {
    if (!each.second.files.empty() && (!first || goes_before(each.second, first->second))) first = &each;
  }
  if (!first) return std::nullopt;
  return Victim{first->first, first->second.by_age.begin()->second};
}

bool DiskLedger::note_eviction(const Victim& victim) {
  forget(victim.space, victim.entry);
  const Space& space = spaces_.at(victim.space);
  for (const OnEviction* user : space.users) (*user)(victim.entry);
  return space.users.empty() && space.files.empty();
}

}  // namespace stoker
