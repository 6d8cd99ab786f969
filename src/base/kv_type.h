#pragma once

#include <algorithm>
#include <type_traits>

namespace stoker {

// In the quantised types, each kKvGroup numbers share a scale in half precision.
enum class KvType {
  kHalf,
  kQ8,  // Levels from -127 to 127.
  kQ4,  // Levels from -8 to 7. The group's largest number becomes -8, so the scale has a sign.
};

constexpr int kKvGroup = 32;  // With a quantised type, head_dim is a multiple of this.

constexpr int kv_bits(KvType type) { return type == KvType::kHalf ? 16 : type == KvType::kQ8 ? 8 : 4; }

// A few dimensions of a trained model's keys are far larger than the rest, which 16 levels cannot bridge. So
// with kQ4, each run of this many dimensions of keys and queries is multiplied by a Hadamard matrix. That
// evens them out and leaves the scores as they are.
constexpr int hadamard_length(int head_dim) { return std::min(head_dim & -head_dim, 256); }

// Returns visitor(type), with the type as a constant.
template <typename Visitor>
decltype(auto) visit_kv_type(KvType type, Visitor&& visitor) {
  if (type == KvType::kQ8) return visitor(std::integral_constant<KvType, KvType::kQ8>{});
  if (type == KvType::kQ4) return visitor(std::integral_constant<KvType, KvType::kQ4>{});
  return visitor(std::integral_constant<KvType, KvType::kHalf>{});
}

}  // namespace stoker
