#pragma once

#include "device/operations.h"

namespace stoker::cuda {

// A page is [kv_heads, keys then values, tokens, head_dim], so that attention reads one run of memory per
// page and head. Queries are in half precision too, and already carry the softmax's scale in base 2.
constexpr int first_row_of_head(int kv_head) { return kv_head * 2 * kPageTokens; }

// With KvType::kQ8, a head's rows are bytes, and their scales follow them.
struct ByteHead {
  static constexpr int kZero = 128;

  int head_dim;

  constexpr int code_offset(int row, int dim) const { return row * head_dim + dim; }
  constexpr int scale_bytes(int rows) const { return rows * (head_dim / kKvGroup) * 2; }
  constexpr int scale_offset(int row, int dim) const {
    return code_offset(2 * kPageTokens, 0) + code_offset(row, dim) / kKvGroup * 2;
  }
  constexpr int bytes() const { return scale_offset(2 * kPageTokens, 0); }
};

constexpr float kLog2E = 1.44269504F;

__device__ inline float query_scale(int head_dim) { return kLog2E * rsqrtf(head_dim); }

}  // namespace stoker::cuda
