#pragma once

#include <cstdint>

namespace stoker {

using TokenId = int32_t;
using PageId = int32_t;

// Tokens per page of attention state: one AVX-512 vector of scores, and one tensor-core step.
constexpr int kPageTokens = 16;

}  // namespace stoker
