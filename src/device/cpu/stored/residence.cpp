#include <algorithm>
#include <cstring>
#include <vector>

#include <unistd.h>

#include "base/arithmetic.h"
#include "device/cpu/cpu.h"
#include "device/cpu/kernels.h"
#include "device/cpu/thread_pool.h"
#include "device/host_memory.h"
#include "formats/copies.h"
#include "host/resources.h"

namespace stoker {
namespace {

// Each thread then reads one stream, which is what a disk's read-ahead expects.
std::vector<StoredTensor*> in_file_order(std::span<StoredExpert* const> experts) {
  std::vector<StoredTensor*> tensors;
  for (StoredExpert* expert : experts)
    tensors.insert(tensors.end(), {&expert->gate, &expert->up, &expert->down});
  std::ranges::sort(tensors, {}, [](const StoredTensor* tensor) { return tensor->bytes.data(); });
  return tensors;
}

}  // namespace

void fault_in(std::span<StoredExpert* const> experts) {
  const std::vector<StoredTensor*> tensors = in_file_order(experts);
  const size_t page = sysconf(_SC_PAGESIZE);
  cpu::ThreadPool(usable_threads())
      .for_each(static_cast<int>(tensors.size()), 1, [&](int index, int /*thread*/) {
        for (const std::span<const volatile std::byte> bytes : tensors[index]->parts()) {
          for (size_t at = 0; !bytes.empty() && at < bytes.size() + page - 1; at += page) {
            [[maybe_unused]] const std::byte touched = bytes[std::min(at, bytes.size() - 1)];
          }
        }
      });
}

Buffer read_into_ram(std::span<StoredExpert* const> experts, bool locks) {
  const std::vector<StoredTensor*> tensors = in_file_order(experts);
  std::vector<size_t> offsets = {0};
  for (const StoredTensor* tensor : tensors)
    offsets.push_back(round_up(offsets.back() + copy_bytes(*tensor), cpu::kCacheLine));
  Buffer memory = map_memory(offsets.back());
  if (locks) lock_memory({memory.get(), offsets.back()});
  cpu::ThreadPool(usable_threads())
      .for_each(static_cast<int>(tensors.size()), 1, [&](int index, int /*thread*/) {
        StoredTensor copy = copy_matrix(*tensors[index], memory.get() + offsets[index]);
        tensors[index]->release_pages();
        *tensors[index] = std::move(copy);
      });
  return memory;
}

}  // namespace stoker
