#include <chrono>
#include <future>

#include "base/error.h"
#include "device/cuda/cuda.h"
#include "device/device_test.h"
#include "device/rendezvous.h"

namespace stoker {
namespace {

// Small whole numbers, which are exact in BF16. They differ by rank, round and place.
std::vector<float> numbers_of_rank(int rank, int round, size_t count) {
  std::vector<float> numbers(count);
  for (size_t i = 0; i < count; ++i)
    numbers[i] = static_cast<float>((i % 251 + size_t{7} * rank + round) % 61) - 30;
  return numbers;
}

// One rank, on its own thread.
class Member {
 public:
  Member(Device& on_device, Collective& of_device, int its_rank)
      : device(on_device), collective(of_device), rank(its_rank) {}

  // Two parts, which add up to the numbers.
  PartialSums put(const std::vector<float>& numbers, int rows) {
    std::vector<float> parts(2 * numbers.size(), 1);
    for (size_t i = 0; i < numbers.size(); ++i) parts[i] = numbers[i] - 1;
    void* memory = buffers_.emplace_back(device.allocate(sizeof(float) * parts.size())).get();
    device.upload(memory, parts.data(), sizeof(float) * parts.size());
    return {memory, DType::kF32, 2, rows, static_cast<int>(numbers.size()) / rows};
  }

  std::vector<std::byte> get(const void* memory, size_t count) {
    std::vector<std::byte> bytes(count);
    device.download(bytes.data(), memory, count);
    const auto fence = device.make_fence();
    fence->place();
    fence->wait();
    return bytes;
  }

  std::vector<float> get(const PartialSums& sums) {
    const size_t bytes = stored_bytes(sums.type, int64_t{sums.parts} * sums.rows * sums.columns);
    return reference::add_up(get(sums.data, bytes), sums.type, sums.rows, sums.columns).numbers;
  }

  Device& device;
  Collective& collective;
  const int rank;

 private:
  std::vector<Buffer> buffers_;
};

class CollectiveTest : public DeviceTest {
 protected:
  static constexpr int kWidth = 1024;

  void on_ranks(int ranks, const std::function<void(Member&)>& work) {
    std::vector<std::unique_ptr<Device>> owned;
    std::vector<Device*> devices;
    for (int rank = 0; rank < ranks; ++rank) {
      owned.push_back(on_cpu() ? make_cpu_device(1, GetParam().cpu) : make_cuda_device());
      devices.push_back(owned.back().get());
    }
    const Collectives collectives = devices.front()->connect(
        devices, {.ranks = ranks, .tokens = 1100, .width = kWidth, .logit_rows = 8, .vocab_size = 200'000});
    std::vector<Member> members;
    members.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) members.emplace_back(*devices[rank], *collectives[rank], rank);
    std::vector<std::future<void>> ends;
    ends.reserve(ranks);
    for (Member& member : members) ends.push_back(std::async(std::launch::async, work, std::ref(member)));
    for (std::future<void>& end : ends) end.get();
  }

  static std::vector<float> total(int ranks, int round, size_t count) {
    std::vector<float> sums(count);
    for (int rank = 0; rank < ranks; ++rank)
      std::ranges::transform(sums, numbers_of_rank(rank, round, count), sums.begin(), std::plus());
    return sums;
  }
};

INSTANTIATE_TEST_SUITE_P(, CollectiveTest, testing::Values(device_choices().front(), DeviceChoice{"cuda"}),
                         testing::PrintToStringParamName());

TEST_P(CollectiveTest, EveryRankGetsTheSum) {
  for (const int ranks : {2, 4}) {
    on_ranks(ranks, [&](Member& member) {
      for (int round = 0; const int rows : {1, 3, 70, 1, 513, 600, 2}) {
        const size_t count = size_t{kWidth} * rows;
        const PartialSums own = member.put(numbers_of_rank(member.rank, ++round, count), rows);
        EXPECT_TRUE(member.get(member.collective.all_reduce(own)) == total(ranks, round, count)) << rows;
      }
    });
  }
}

TEST_P(CollectiveTest, SumsWhatIsComputedSliceBySlice) {
  on_ranks(2, [&](Member& member) {
    for (const int rows : {5, 1100, 777}) {
      const std::vector<float> own = numbers_of_rank(member.rank, rows, size_t{kWidth} * rows);
      const PartialSums sums = member.collective.all_reduce_rows({0, rows}, kWidth, [&](IndexRange slice) {
        return member.put({own.begin() + slice.first * kWidth, own.begin() + slice.end() * kWidth},
                          slice.count);
      });
      EXPECT_TRUE(member.get(sums) == total(2, rows, own.size())) << rows;
    }
  });
}

TEST_P(CollectiveTest, GathersColumnsOfAnyWidth) {
  const std::vector<IndexRange> columns{{0, 131'072}, {131'072, 1001}};
  on_ranks(2, [&](Member& member) {
    for (const int rows : {1, 5}) {
      const auto part_of = [&](int rank) {
        return numbers_of_rank(rank, rows, size_t{1} * rows * columns[rank].count);
      };
      const std::vector parts{part_of(0), part_of(1)};
      std::vector<float> expected;
      for (int row = 0; row < rows; ++row) {
        for (int rank = 0; rank < 2; ++rank)
          std::copy_n(parts[rank].begin() + row * columns[rank].count, columns[rank].count,
                      std::back_inserter(expected));
      }
      EXPECT_TRUE(member.get(member.collective.all_gather(member.put(parts[member.rank], rows), columns)) ==
                  expected);
    }
  });
}

TEST_P(CollectiveTest, BroadcastsTheNumbersOfRankZero) {
  on_ranks(3, [&](Member& member) {
    constexpr size_t kCount = 1001;
    auto* numbers =
        static_cast<int32_t*>(const_cast<void*>(member.put(numbers_of_rank(member.rank, 0, kCount), 1).data));
    member.collective.broadcast({numbers, 2 * kCount});
    EXPECT_EQ(member.get({numbers, DType::kF32, 2, 1, kCount}), numbers_of_rank(0, 0, kCount));
  });
}

// Each sum is added to what the next is made from, so a stale or lost one would show at the end.
TEST_P(CollectiveTest, AGraphSumsAnewEachTime) {
  if (on_cpu()) GTEST_SKIP() << "the CPU has no graphs";
  on_ranks(2, [&](Member& member) {
    constexpr int kRows = 9;
    constexpr int kReplays = 5;
    const PartialSums own = member.put(numbers_of_rank(member.rank, 0, size_t{kRows} * kWidth), kRows);
    const View<float> table{static_cast<float*>(const_cast<void*>(own.data)), kRows, kWidth};
    const PartialSums first_part{.data = table.data, .rows = kRows, .columns = kWidth};
    const auto graph = member.device.capture([&] {
      for (int i = 0; i < 2; ++i)
        member.device.copy_rows({.from = member.collective.all_reduce(first_part), .to = table});
    });
    for (int i = 0; i < kReplays; ++i) {
      member.collective.meet();
      graph->replay();
      member.collective.meet();
    }
    std::vector<float> expected = total(2, 0, size_t{kRows} * kWidth);
    for (float& number : expected) number = (number - 2) * (1 << (2 * kReplays - 1));
    EXPECT_TRUE(member.get(first_part) == expected);
  });
}

TEST_P(CollectiveTest, ARankThatFailsReleasesTheOthers) {
  on_ranks(2, [&](Member& member) {
    if (member.rank == 1) return member.collective.abandon("out of order");
    EXPECT_THROW(member.collective.all_reduce(member.put(std::vector<float>(kWidth), 1)), Error);
  });
}

TEST(Rendezvous, GivesUpOnARankThatNeverComes) {
  Rendezvous rendezvous(2, std::chrono::milliseconds(1));
  EXPECT_THROW(rendezvous.meet(), Error);
  EXPECT_THROW(rendezvous.meet(), Error);
}

}  // namespace
}  // namespace stoker
