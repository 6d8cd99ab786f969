#include "host/bandwidth.h"

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/units.h"
#include "host/resources.h"

namespace stoker {

double measure_ram_bandwidth(int threads) {
  using Clock = std::chrono::steady_clock;
  constexpr uint64_t kBytesPerThread = 96 * kMiB;  // More than a core's share of any cache.
  constexpr int kPasses = 3;
  const size_t share = std::min(kBytesPerThread, read_ram().available / 8 / threads);

  std::vector<Clock::time_point> marks;
  marks.reserve(kPasses + 1);
  std::barrier pass_done(threads, [&]() noexcept { marks.push_back(Clock::now()); });
  const auto read = [&] {
    const std::vector<char> ones(share, 1);
    pass_done.arrive_and_wait();
    for (int pass = 0; pass < kPasses; ++pass) {
      // The C library searches with the widest vectors that the processor has.
      STOKER_CHECK(std::memchr(ones.data(), 0, share) == nullptr);
      pass_done.arrive_and_wait();
    }
  };
  std::vector<std::jthread> readers(threads);
  for (std::jthread& reader : readers) reader = std::jthread(read);
  readers.clear();

  Seconds best = Seconds::max();
  for (int pass = 0; pass < kPasses; ++pass) best = std::min<Seconds>(best, marks[pass + 1] - marks[pass]);
  return static_cast<double>(share) * threads / best.count();
}

}  // namespace stoker
