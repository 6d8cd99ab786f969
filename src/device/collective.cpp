#include "device/collective.h"

#include <algorithm>

#include "base/units.h"

namespace stoker {

size_t CollectiveLimits::result_bytes(DType activation_type) const {
  return std::max(stored_bytes(activation_type, int64_t{ranks} * tokens * width),
                  sizeof(float) * logit_rows * vocab_size);
}

// Two sums in BF16, and the channels for small messages.
size_t CollectiveLimits::outbox_bytes() const {
  return 2 * stored_bytes(DType::kBF16, int64_t{tokens} * width) + 5 * kMiB;
}

}  // namespace stoker
