#pragma once

#include "device/cuda/runtime.h"

// Moves pages between the pool, where their parts lie far apart, and a buffer in which each is in one piece.
namespace stoker::cuda {

struct PackedRegion {
  PageRegion region;
  size_t offset;  // Within a packed page.
};

// Travels as a kernel's argument, so it needs no copy of its own.
struct PageList {
  static constexpr int kCapacity = 512;

  int count;
  PageId pages[kCapacity];
};

struct PagePacking {
  const PackedRegion* regions;  // In device memory.
  int region_count;
  std::byte* packed;  // [pages of the list, page_bytes]
  size_t page_bytes;
};

void pack_pages(const Queue& queue, const PagePacking& packing, const PageList& list);
void unpack_pages(const Queue& queue, const PagePacking& packing, const PageList& list);

void stash(const Queue& queue, const StashArgs& args);  // The width is a multiple of 4.

}  // namespace stoker::cuda
