#pragma once

#include <cstddef>

#include "base/arithmetic.h"

// The single-threaded kernels that multiply weights as they lie in the model file. Like the others, they are
// compiled once per instruction set.
namespace stoker::cpu {

// A product is best given this many rows, which stay in the cache while they meet all tokens.
constexpr int kStoredTaskRows = 16;

// Far enough to cover the latency of RAM at the speed of one core.
constexpr size_t kStoredFetchAheadBytes = 4096;

// The room that one token's activations need in any format. The extra cache line keeps neighbouring tokens
// out of each other's cache sets.
constexpr size_t converted_bytes(int inputs) { return sizeof(float) * round_up(inputs, 256) + 64; }

// out = tokens * transpose(rows)
struct StoredProduct {
  const std::byte* rows;
  int row_count;
  int inputs;
  size_t row_stride;
  const std::byte* next_rows;      // What this thread will probably read next, to be fetched meanwhile.
  const std::byte* const* tokens;  // Converted.
  int token_count;
  float* out;
  ptrdiff_t out_stride;  // In floats.
};

struct StoredFormat {
  // `converted` has converted_bytes(count), and may be where `numbers` are.
  void (*convert)(const float* numbers, int count, std::byte* converted);
  void (*multiply)(const StoredProduct& product);
};

}  // namespace stoker::cpu
