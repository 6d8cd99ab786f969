#include "engine/embedding_cache.h"

#include <future>

#include <gtest/gtest.h>

#include "device/host_memory.h"

namespace stoker {
namespace {

class EmbeddingCacheTest : public testing::Test {
 protected:
  static constexpr int kWidth = 1 << 16;

  std::shared_ptr<const EmbeddingSource::Claim> claim(uint8_t name) {
    return cache_->claim(
        std::make_shared<InputImage>(InputImage{.digest = {name}, .layout = {.tokens = {1, 1}}}));
  }

  // Returns the image's name.
  int make_next() {
    EmbeddingCache::Entry& entry = *cache_->begin_next({});
    entry.memory = map_memory(sizeof(float) * entry.numbers);
    const int name = entry.digest[0];
    cache_->finish(entry, /*is_made=*/true);
    return name;
  }

  std::shared_ptr<EmbeddingCache> cache_ =
      std::make_shared<EmbeddingCache>(2 * sizeof(float) * kWidth, kWidth);
};

TEST_F(EmbeddingCacheTest, MakesEachImageOnceAndNoneThatNobodyWaitsFor) {
  claim(1);
  const auto first = claim(2);
  const auto second = claim(2);
  EXPECT_TRUE(first->rows().empty());
  EXPECT_EQ(make_next(), 2);
  EXPECT_EQ(first->rows().size(), kWidth);
  EXPECT_EQ(first->rows().data(), second->rows().data());
}

TEST_F(EmbeddingCacheTest, WaitsForRoomAndEvictsWhatWasUsedLongestAgo) {
  auto held = std::vector{claim(1), claim(2), claim(3)};
  make_next();
  make_next();
  std::future<int> third = std::async(std::launch::async, [&] { return make_next(); });
  EXPECT_EQ(third.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  held[1].reset();
  EXPECT_EQ(third.get(), 3);
  held.clear();
  EXPECT_FALSE(claim(1)->rows().empty());
  EXPECT_TRUE(claim(2)->rows().empty());
}

TEST_F(EmbeddingCacheTest, StartsAgainOnAnImageThatIsClaimedWhileItIsGivenUp) {
  auto held = claim(1);
  EmbeddingCache::Entry& entry = *cache_->begin_next({});
  held.reset();
  held = claim(1);
  cache_->finish(entry, /*is_made=*/false);
  EXPECT_EQ(make_next(), 1);
  EXPECT_FALSE(held->rows().empty());
}

}  // namespace
}  // namespace stoker
