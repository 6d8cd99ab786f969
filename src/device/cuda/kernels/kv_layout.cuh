#pragma once

#include "device/cuda/kernels/mma.cuh"
#include "device/operations.h"

namespace stoker::cuda {

// A page is [kv_heads, keys then values, tokens, head_dim], so that attention reads one run of memory per
// page and head. Queries are in half precision too, and already carry the softmax's scale in base 2.
constexpr int first_row_of_head(int kv_head) { return kv_head * 2 * kPageTokens; }

// With a quantised type, a head's rows are codes, and their scales follow them. Eight nibbles fill a word
// with the even dimensions first, so that one mask leaves two neighbours in its halves.
template <KvType Type>
struct CodedHead {
  static constexpr int kBits = kv_bits(Type);
  static constexpr int kZero = 1 << (kBits - 1);
  using Chunk = std::conditional_t<kBits == 8, uint2, uint32_t>;  // Eight codes.

  int head_dim;

  constexpr int code_offset(int row, int dim) const { return (row * head_dim + dim) / (8 / kBits); }
  constexpr int scale_bytes(int rows) const { return rows * (head_dim / kKvGroup) * 2; }
  constexpr int scale_offset(int row, int dim) const {
    return code_offset(2 * kPageTokens, 0) + (row * head_dim + dim) / kKvGroup * 2;
  }
  constexpr int bytes() const { return scale_offset(2 * kPageTokens, 0); }
};

// Under the byte 0x64, a code c reads as 1024 + c in half precision.
template <KvType Type>
__device__ uint32_t scale_raised_codes(uint32_t raised, __half2 scales) {
  return bits_of((pair_of<__half2>(raised) - __float2half2_rn(1024 + CodedHead<Type>::kZero)) * scales);
}

// Two bytes, picked by `selector`, as levels times their scales.
__device__ inline uint32_t widen_bytes(uint32_t codes, int selector, __half2 scales) {
  return scale_raised_codes<KvType::kQ8>(__byte_perm(codes, 0x64, selector), scales);
}

// Likewise nibble `index` of each half.
__device__ inline uint32_t widen_nibbles(uint32_t codes, int index, __half2 scales) {
  return scale_raised_codes<KvType::kQ4>((codes >> 4 * index & 0x000f000f) | 0x64006400, scales);
}

__device__ inline uint4 widen_chunk(uint2 bytes, __half2 scale) {
  return {widen_bytes(bytes.x, 0x4140, scale), widen_bytes(bytes.x, 0x4342, scale),
          widen_bytes(bytes.y, 0x4140, scale), widen_bytes(bytes.y, 0x4342, scale)};
}

__device__ inline uint4 widen_chunk(uint32_t nibbles, __half2 scale) {
  return {widen_nibbles(nibbles, 0, scale), widen_nibbles(nibbles, 1, scale),
          widen_nibbles(nibbles, 2, scale), widen_nibbles(nibbles, 3, scale)};
}

constexpr float kLog2E = 1.44269504F;

__device__ inline float query_scale(int head_dim) { return kLog2E * rsqrtf(head_dim); }

}  // namespace stoker::cuda
