#pragma once

#include "device/cpu/kernels/simd.h"
#include "device/operations.h"

// Within a page each head has its values, [token][dimension], and then its keys, [dimension][token]. So
// scores and outputs both come from broadcasts times whole vectors. A vector that runs over the end of the
// last token's values stays inside the page.
namespace stoker::cpu::STOKER_ISA {

STOKER_INLINE uint16_t* values_in_page(const KvPages& pages, PageId page, int kv_head, int head_dim) {
  return reinterpret_cast<uint16_t*>(pages.data + page * pages.page_stride) +
         2 * kPageTokens * kv_head * head_dim;
}

STOKER_INLINE uint16_t* keys_in_page(const KvPages& pages, PageId page, int kv_head, int head_dim) {
  return values_in_page(pages, page, kv_head, head_dim) + kPageTokens * head_dim;
}

}  // namespace stoker::cpu::STOKER_ISA
