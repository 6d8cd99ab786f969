#include "device/cpu/memory.h"

#include <cstdint>

#include <sys/mman.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"

namespace stoker::cpu {

Buffer map_memory(size_t bytes) {
  constexpr size_t kHugePage = 2 * kMiB;
  const size_t alignment = bytes >= kHugePage ? kHugePage : 1;
  const size_t mapped_bytes = bytes + alignment;
  void* mapped = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    fail("cannot allocate {} of RAM. Use a smaller model, context or batch.", format_size(bytes));
  }
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  std::byte* start = static_cast<std::byte*>(mapped) + (round_up(address, alignment) - address);
  // The last part keeps small pages, so that no memory is lost to rounding.
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {start, [=](std::byte*) { munmap(mapped, mapped_bytes); }};
}

}  // namespace stoker::cpu
