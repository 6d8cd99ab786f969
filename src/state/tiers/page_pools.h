#pragma once

#include <memory>
#include <vector>

#include "device/device.h"

namespace stoker {

// Where the parts of each page lie, on the devices that share a model's layers. These must outlive it.
class PagePools {
 public:
  void add(Device& device, std::vector<PageRegion> regions) {
    pools_.push_back({&device, std::move(regions)});
  }

  void add(const PagePools& more) { pools_.insert(pools_.end(), more.pools_.begin(), more.pools_.end()); }

  bool is_empty() const { return pools_.empty(); }

  // A GPU if there is one, as those take the last layers. What it pins serves all.
  Device& last_device() const { return *pools_.back().device; }

  std::unique_ptr<CopyQueue> make_copy_queue() const;

 private:
  struct Pool {
    Device* device;
    std::vector<PageRegion> regions;
  };

  std::vector<Pool> pools_;
};

}  // namespace stoker
