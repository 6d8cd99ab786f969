#include "formats/stored_tensor.h"

#include <functional>
#include <numeric>

#include <sys/mman.h>
#include <unistd.h>

namespace stoker {

void StoredTensor::release_pages() const {
  if (!file_backed) return;
  // A page shared with a neighbour goes too. It comes back from the file when it is next read.
  const size_t into_page = reinterpret_cast<uintptr_t>(bytes.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(bytes.data()) - into_page, bytes.size() + into_page, MADV_DONTNEED);
}

std::vector<float> decode(const StoredTensor& tensor) {
  std::vector<float> numbers(
      std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies{}));
  decode(tensor.type, tensor.bytes.data(), numbers);
  return numbers;
}

}  // namespace stoker
