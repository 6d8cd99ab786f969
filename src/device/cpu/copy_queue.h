#pragma once

#include <cstring>
#include <vector>

#include "device/copy_queue.h"

namespace stoker::cpu {

// Copies at once, on the caller's thread.
class ImmediateCopyQueue final : public CopyQueue {
 public:
  explicit ImmediateCopyQueue(std::span<const PageRegion> regions)
      : regions_(regions.begin(), regions.end()) {}

  void download(std::span<const PageCopy> copies) override {
    for_parts(copies, [](std::byte* pool, std::byte* host, size_t bytes) { std::memcpy(host, pool, bytes); });
  }

  void upload(std::span<const PageCopy> copies) override {
    for_parts(copies, [](std::byte* pool, std::byte* host, size_t bytes) { std::memcpy(pool, host, bytes); });
  }

  void wait() override {}

 private:
  void for_parts(std::span<const PageCopy> copies, auto visit) const {
    for (auto [page, host] : copies) {
      for (const PageRegion& region : regions_) {
        visit(region.data + page * region.page_bytes, host, region.page_bytes);
        host += region.page_bytes;
      }
    }
  }

  std::vector<PageRegion> regions_;
};

}  // namespace stoker::cpu
