#include "device/cuda/copy_queue.h"

#include <algorithm>
#include <future>
#include <vector>

#include "base/error.h"
#include "device/cuda/kernels/pages.h"

namespace stoker::cuda {
namespace {

// Parts of this size fill the bus by themselves, as those of a recurrent state do.
constexpr size_t kLeastDirectBytes = size_t{256} << 10;

class StreamCopyQueue : public CopyQueue {
 public:
  void wait() final { check(cudaStreamSynchronize(queue_.stream), "copy pages"); }

 protected:
  // Its short kernels go ahead of the model's, or the bus would idle behind each long one.
  explicit StreamCopyQueue(const Queue& compute) : queue_(compute) {
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the range of priorities");
    stream_ = make_stream(highest);
    queue_.stream = stream_.get();
    queue_.overlaps_launches = false;
  }

  const Queue& queue() const { return queue_; }

  auto saver() const {
    return [this](const std::byte* device, std::byte* host, size_t bytes) {
      check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, queue_.stream), "save pages");
    };
  }

  auto restorer() const {
    return [this](std::byte* device, const std::byte* host, size_t bytes) {
      check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, queue_.stream), "restore pages");
    };
  }

 private:
  Queue queue_;
  Stream stream_{nullptr, cudaStreamDestroy};
};

class DirectCopyQueue final : public StreamCopyQueue {
 public:
  DirectCopyQueue(const Queue& compute, std::span<const PageRegion> regions)
      : StreamCopyQueue(compute), regions_(regions.begin(), regions.end()) {}

  void download(std::span<const PageCopy> copies) override { for_parts(copies, saver()); }
  void upload(std::span<const PageCopy> copies) override { for_parts(copies, restorer()); }

 private:
  void for_parts(std::span<const PageCopy> copies, auto visit) const {
    queue().select();
    for (auto [page, host] : copies) {
      for (const auto [data, bytes] : regions_) {
        visit(data + page * bytes, host, bytes);
        host += bytes;
      }
    }
  }

  std::vector<PageRegion> regions_;
};

// A KV page's part in one layer is too small to fill the bus. So a kernel packs pages in a buffer on the GPU,
// and each run of them that is also in one piece on the host crosses in one copy.
class PackingCopyQueue final : public StreamCopyQueue {
 public:
  PackingCopyQueue(const Queue& compute, std::span<const PageRegion> regions) : StreamCopyQueue(compute) {
    std::vector<PackedRegion> table;
    size_t page_bytes = 0;
    for (const PageRegion& region : regions) {
      STOKER_CHECK(region.page_bytes % 16 == 0);
      table.push_back({region, page_bytes});
      page_bytes += region.page_bytes;
    }
    const size_t table_bytes = std::span(table).size_bytes();
    round_pages_ = std::clamp<size_t>(kGpuBufferBytes / page_bytes, 1, PageList::kCapacity);
    packed_ = allocate_on_gpu(queue(), round_pages_ * page_bytes);
    table_ = allocate_on_gpu(queue(), table_bytes);
    check(cudaMemcpyAsync(table_.get(), table.data(), table_bytes, cudaMemcpyHostToDevice, queue().stream),
          "copy to the GPU");
    packing_ = {.regions = reinterpret_cast<const PackedRegion*>(table_.get()),
                .region_count = static_cast<int>(table.size()),
                .packed = packed_.get(),
                .page_bytes = page_bytes};
    wait();
  }

  void download(std::span<const PageCopy> copies) override {
    for_rounds(copies, [&](std::span<const PageCopy> round, const PageList& list) {
      pack_pages(queue(), packing_, list);
      for_runs(round, saver());
    });
  }

  void upload(std::span<const PageCopy> copies) override {
    for_rounds(copies, [&](std::span<const PageCopy> round, const PageList& list) {
      for_runs(round, restorer());
      unpack_pages(queue(), packing_, list);
    });
  }

 private:
  // Each round fills the buffer once.
  void for_rounds(std::span<const PageCopy> copies, auto visit) const {
    queue().select();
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
  if (std::ranges::all_of(regions, [](PageRegion region) { return region.page_bytes >= kLeastDirectBytes; }))
    return std::make_unique<DirectCopyQueue>(compute, regions);
  return std::make_unique<PackingCopyQueue>(compute, regions);
}

Pin pin_host_memory(const Queue& queue, std::span<std::byte> memory) {
  fault_in(memory);
  queue.select();
  check(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable), "pin host memory");
  return {memory.data(), cudaHostUnregister};
}

}  // namespace stoker::cuda
