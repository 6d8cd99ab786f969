#pragma once

#include <cstddef>

#include "base/arithmetic.h"

namespace stoker {

// Carves arrays out of one block of memory. With no block it only counts, so that the code which lays memory
// out is also the code that sizes it.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  Arena() = default;
  explicit Arena(std::byte* block) : block_(block) {}

  template <typename T>
  T* take(size_t count) {
    const size_t offset = round_up(bytes_, kAlignment);
    bytes_ = offset + count * sizeof(T);
    return block_ ? reinterpret_cast<T*>(block_ + offset) : nullptr;
  }

  size_t bytes() const { return bytes_; }

 private:
  std::byte* block_ = nullptr;
  size_t bytes_ = 0;
};

// The size of a struct of arrays whose constructor takes an arena and `args`.
template <typename Arrays, typename... Args>
size_t arena_bytes(const Args&... args) {
  Arena arena;
  [[maybe_unused]] const Arrays arrays(arena, args...);
  return arena.bytes();
}

template <typename Arrays, typename... Args>
Arrays lay_out(std::byte* block, const Args&... args) {
  Arena arena(block);
  return Arrays(arena, args...);
}

}  // namespace stoker
