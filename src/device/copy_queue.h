#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/ids.h"

namespace stoker {

// One part of every page, such as a layer's keys and values. In host memory a page is its parts in order.
struct PageRegion {
  std::byte* data;    // On the device. Page i's part starts at data + i * page_bytes.
  size_t page_bytes;  // A multiple of 16.
};

struct PageCopy {
  PageId page;
  std::byte* host;  // A whole page, in pinned memory.
};

// Copies whole pages between a device and the host, beside the device's operations and in no order with
// them: the caller sees to it that none touches a page while it is written, and none writes one while it is
// read. Used by one thread at a time, which need not be the device's. Must die before its device.
class CopyQueue {
 public:
  // What a GPU's queue takes of its memory, unless a single page is larger.
  static constexpr size_t kGpuBufferBytes = size_t{32} << 20;

  virtual ~CopyQueue() = default;

  // These may only join the queue.
  virtual void download(std::span<const PageCopy> copies) = 0;
  virtual void upload(std::span<const PageCopy> copies) = 0;

  // For all copies so far. Throws Error if the device has failed.
  virtual void wait() = 0;
};

// Keeps host memory fit for copy queues until it dies, which must be before that memory is freed.
using Pin = std::shared_ptr<void>;

}  // namespace stoker
