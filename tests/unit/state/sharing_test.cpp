#include <algorithm>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "state/page_pool.h"
#include "state/tiers/disk_ledger.h"
#include "state/tiers/ram_budget.h"

// How several models share the tiers below their pools.
namespace stoker {
namespace {

Digest numbered_key(int number) { return {static_cast<uint8_t>(number), static_cast<uint8_t>(number >> 8)}; }

TEST(PagePool, ShrinkingKeepsTheNewestPagesUnderLowIds) {
  std::mt19937 random(3);
  for (int round = 0; round < 50; ++round) {
    PrefixIndex index;
    PagePool pool(index, Tier::kRam, 40);
    std::vector<int> content(pool.capacity());
    const int written = static_cast<int>(random() % 100);
    for (int number = 0; number < written; ++number) {
      const PageId page = pool.take();
      content[page] = number;
      if (random() % 8 != 0) pool.publish(page, numbered_key(number));
      pool.release(page);
    }
    std::vector<int> expected;
    for (const PageId page : pool.in_eviction_order()) expected.push_back(content[page]);
    const int capacity = 1 + static_cast<int>(random() % 39);
    expected.erase(expected.begin(), expected.end() - std::min<ptrdiff_t>(capacity, std::ssize(expected)));

    const std::vector<PagePool::Relocation> relocations = pool.shrink_to(capacity).value();
    for (const auto [from, to] : relocations) content[to] = content[from];
    content.resize(capacity);
    std::vector<int> kept;
    for (const PageId page : pool.in_eviction_order()) {
      kept.push_back(content.at(page));
      ASSERT_EQ(pool.find(numbered_key(kept.back())), page);
    }
    ASSERT_EQ(kept, expected);
    for (int taken = 0; taken < capacity; ++taken) ASSERT_LT(pool.take(), capacity);
    ASSERT_FALSE(pool.shrink_to(capacity - 1));  // They are held.
  }
}

// Both take all that they may, and give way when they must. Returns what they hold then.
std::vector<uint64_t> compete(const std::vector<RamBudget::Account*>& accounts, std::vector<uint64_t> held,
                              const std::vector<uint64_t>& slabs) {
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (size_t i = 0; i < accounts.size(); ++i) {
      if (accounts[i]->must_give_way()) {
        accounts[i]->give_back(slabs[i]);
        held[i] -= slabs[i];
        has_changed = true;
      } else if (accounts[i]->take(slabs[i])) {
        held[i] += slabs[i];
        has_changed = true;
      }
    }
  }
  return held;
}

TEST(RamBudget, OneMayTakeAllUntilAnotherWantsItsPart) {
  const auto budget = std::make_shared<RamBudget>(1000);
  int calls = 0;
  RamBudget::Account busy(budget, 10, [&] { ++calls; });
  RamBudget::Account late(budget, 30, [] {});
  EXPECT_EQ(compete({&busy}, {10}, {10}), std::vector<uint64_t>{970});

  calls = 0;
  ASSERT_TRUE(late.take(30));
  EXPECT_FALSE(late.is_covered());
  EXPECT_EQ(calls, 1);
  const std::vector<uint64_t> held = compete({&busy, &late}, {970, 60}, {10, 30});
  EXPECT_EQ(held, (std::vector<uint64_t>{520, 480}));
  EXPECT_TRUE(late.is_covered());

  budget->set_room(20);
  EXPECT_EQ(compete({&busy, &late}, held, {10, 30}), (std::vector<uint64_t>{10, 30}));
}

TEST(DiskLedger, StaleFilesMakeWayFirstAndThenThoseOfTheLargestModel) {
  const auto files = [](int count, int first_second) {
    std::vector<EntryFile> made(count);
    for (int i = 0; i < count; ++i)
      made[i] = {EntryKind::kPage, numbered_key(i), 1,
                 EntryFile::Time(std::chrono::seconds(first_second + i))};
    return made;
  };
  const std::vector<CacheNamespace> found{
      {"large", files(4, 10)}, {"small", files(2, 0)}, {"stale", files(1, 20)}};
  DiskLedger ledger;
  ledger.take_stock(found, [](const CacheNamespace& space) { return space.path == "small"; });
  std::vector<Digest> told;
  const DiskLedger::OnEviction tell = [&](const DiskLedger::Entry& entry) { told.push_back(entry.second); };
  ledger.open("large", tell);
  ledger.note_use("large", {EntryKind::kPage, numbered_key(0)}, 1);

  for (const char* expected : {"stale", "large", "large", "large", "small"}) {
    const DiskLedger::Victim victim = ledger.next_victim().value();
    EXPECT_EQ(victim.space, expected);
    EXPECT_EQ(ledger.note_eviction(victim), victim.space == "stale");
  }
  EXPECT_EQ(told, (std::vector{numbered_key(1), numbered_key(2), numbered_key(3)}));
  EXPECT_EQ(ledger.bytes(), 2 * disk_bytes(1));
}

}  // namespace
}  // namespace stoker
