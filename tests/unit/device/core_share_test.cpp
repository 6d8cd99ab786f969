#include "device/cpu/core_share.h"

#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "device/cpu/thread_pool.h"

namespace stoker::cpu {
namespace {

int share_of_another_thread(int wanted_threads) {
  int threads = 0;
  std::thread([&] { threads = CoreShare(wanted_threads).threads(); }).join();
  return threads;
}

TEST(CoreShare, BusyThreadsDivideWhatTheMostDemandingAsksFor) {
  EXPECT_EQ(CoreShare(4).threads(), 4);
  const CoreShare own(8);
  EXPECT_EQ(own.threads(), 8);  // A thread does not compete with itself.
  EXPECT_EQ(share_of_another_thread(8), 4);
  EXPECT_EQ(share_of_another_thread(24), 18);
  EXPECT_EQ(share_of_another_thread(1), 1);
}

TEST(CoreShare, PoolsRunEachIndexOnceWhileTheirSharesChange) {
  const auto loop = [](int threads, int rounds) {
    ThreadPool pool(threads);
    for (int round = 0; round < rounds; ++round) {
      std::vector<int> visits(round % 61);
      pool.for_each(round % 61, 1, [&](int index, int /*thread*/) { ++visits[index]; });
      ASSERT_EQ(visits, std::vector<int>(round % 61, 1));
    }
  };
  const std::jthread steady(loop, 6, 3000);
  for (int visit = 0; visit < 20; ++visit) std::thread(loop, 1 + visit % 8, 100).join();
}

}  // namespace
}  // namespace stoker::cpu
