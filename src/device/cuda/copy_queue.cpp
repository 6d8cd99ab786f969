#include "device/cuda/copy_queue.h"

#include <algorithm>
#include <future>
#include <vector>

#include "base/error.h"
#include "device/cuda/kernels/pages.h"

namespace stoker::cuda {
namespace {

// A page's part in one layer is too small to fill the bus. So a kernel packs pages in a buffer on the GPU,
// and each run of them that is also in one piece on the host crosses in one copy.
class StreamCopyQueue final : public CopyQueue {
 public:
  StreamCopyQueue(const Queue& compute, std::span<const PageRegion> regions) : queue_(compute) {
    check(cudaGetDevice(&ordinal_), "name the current GPU");
    create_stream();
    std::vector<PackedRegion> table;
    size_t page_bytes = 0;
    for (const PageRegion& region : regions) {
      STOKER_CHECK(region.page_bytes % 16 == 0);
      table.push_back({region, page_bytes});
      page_bytes += region.page_bytes;
    }
    const size_t table_bytes = std::span(table).size_bytes();
    round_pages_ = std::clamp<size_t>(kGpuBufferBytes / page_bytes, 1, PageList::kCapacity);
    packed_ = allocate_on_gpu(queue_, round_pages_ * page_bytes);
    table_ = allocate_on_gpu(queue_, table_bytes);
    check(cudaMemcpyAsync(table_.get(), table.data(), table_bytes, cudaMemcpyHostToDevice, queue_.stream),
          "copy to the GPU");
    packing_ = {.regions = reinterpret_cast<const PackedRegion*>(table_.get()),
                .region_count = static_cast<int>(table.size()),
                .packed = packed_.get(),
                .page_bytes = page_bytes};
    wait();
  }

  void download(std::span<const PageCopy> copies) override {
    for_rounds(copies, [&](std::span<const PageCopy> round, const PageList& list) {
      pack_pages(queue_, packing_, list);
      for_runs(round, [&](std::byte* packed, std::byte* host, size_t bytes) {
        check(cudaMemcpyAsync(host, packed, bytes, cudaMemcpyDeviceToHost, queue_.stream), "save pages");
      });
    });
  }

  void upload(std::span<const PageCopy> copies) override {
    for_rounds(copies, [&](std::span<const PageCopy> round, const PageList& list) {
      for_runs(round, [&](std::byte* packed, std::byte* host, size_t bytes) {
        check(cudaMemcpyAsync(packed, host, bytes, cudaMemcpyHostToDevice, queue_.stream), "restore pages");
      });
      unpack_pages(queue_, packing_, list);
    });
  }

  void wait() override { check(cudaStreamSynchronize(queue_.stream), "copy pages"); }

 private:
  // Its short kernels go ahead of the model's, or the bus would idle behind each long one.
  void create_stream() {
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the range of priorities");
    stream_ = make_stream(highest);
    queue_.stream = stream_.get();
    queue_.overlaps_launches = false;
  }

  // Each round fills the buffer once.
  void for_rounds(std::span<const PageCopy> copies, auto visit) const {
    check(cudaSetDevice(ordinal_), "select the GPU");
    std::vector<PageCopy> sorted(copies.begin(), copies.end());
    std::ranges::sort(sorted, {}, &PageCopy::host);
    for (std::span<const PageCopy> left = sorted; !left.empty();) {
      const auto round = left.first(std::min(left.size(), round_pages_));
      PageList list{.count = static_cast<int>(round.size())};
      std::ranges::transform(round, list.pages, &PageCopy::page);
      visit(round, list);
      left = left.subspan(round.size());
    }
  }

  void for_runs(std::span<const PageCopy> round, auto visit) const {
    const size_t page_bytes = packing_.page_bytes;
    for (size_t first = 0, end = 1; first < round.size(); first = end++) {
      while (end < round.size() && round[end].host == round[end - 1].host + page_bytes) ++end;
      visit(packing_.packed + first * page_bytes, round[first].host, (end - first) * page_bytes);
    }
  }

  int ordinal_ = 0;
  Queue queue_;
  Stream stream_{nullptr, cudaStreamDestroy};
  size_t round_pages_ = 0;
  Buffer packed_;
  Buffer table_;
  PagePacking packing_{};
};

// Most of the time that pinning takes goes to page faults. Taken here, they run side by side, and not under
// the driver's lock, where they would hold up every launch.
void fault_in(std::span<std::byte> memory) {
  constexpr size_t kThreads = 4;
  constexpr size_t kSystemPage = 4096;
  std::vector<std::future<void>> parts;
  parts.reserve(kThreads);
  for (size_t part = 0; part < kThreads; ++part) {
    parts.push_back(std::async(std::launch::async, [=] {
      const size_t end = memory.size() * (part + 1) / kThreads;
      for (size_t at = memory.size() * part / kThreads; at < end; at += kSystemPage) memory[at] = std::byte{};
    }));
  }
}

}  // namespace

std::unique_ptr<CopyQueue> make_copy_queue(const Queue& compute, std::span<const PageRegion> regions) {
  return std::make_unique<StreamCopyQueue>(compute, regions);
}

Pin pin_host_memory(int ordinal, std::span<std::byte> memory) {
  fault_in(memory);
  check(cudaSetDevice(ordinal), "select the GPU");
  check(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable), "pin host memory");
  return {memory.data(), cudaHostUnregister};
}

}  // namespace stoker::cuda
