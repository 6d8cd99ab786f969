#pragma once

namespace stoker {

enum class KvType {
  kHalf,
  kQ8,  // Signed bytes, with a half-precision scale for each kKvGroup of them.
};

constexpr int kKvGroup = 32;  // With kQ8, head_dim is a multiple of this.

}  // namespace stoker
