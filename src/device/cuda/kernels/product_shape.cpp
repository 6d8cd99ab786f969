#include <algorithm>
#include <bit>
#include <climits>

#include "base/arithmetic.h"
#include "device/cuda/kernels/product.h"

namespace stoker::cuda {
namespace {

// Over half of an H100 multiprocessor's, or two blocks would share one while others idle. What is left lets
// the small kernels in between start early.
constexpr int kLoneBlockBytes = 148 << 10;
constexpr int kSharingBlockBytes = 100 << 10;

// In the time that a block takes for one panel.
constexpr int kWaveCost = 4;
constexpr int kPartCost = 1;

int block_tokens(const Queue& queue, int tokens) {
  return std::clamp<int>(static_cast<int>(std::bit_ceil<unsigned>(tokens)), kLeastProductTokens,
                         queue.is_hopper ? kMostProductTokens : 32);
}

// Two stages of BF16 weights must fit.
int most_panels(const Queue& queue, int tokens) {
  return queue.shared_bytes_per_block < kLoneBlockBytes ? 2 : most_product_panels(tokens);
}

}  // namespace

ProductShape product_shape(const Queue& queue, int tokens, int outputs, int inputs, int most_parts) {
  const int tile = block_tokens(queue, tokens);
  const int depth = divide_up(inputs, kPanelDepth);
  ProductShape best{};
  int least_cost = INT_MAX;
  for (int panels = most_panels(queue, tile); panels >= 2; --panels) {
    const int blocks = divide_up(tokens, tile) * divide_up(outputs, panels * kPanelRows);
    const int parts = std::clamp(queue.multiprocessors / blocks, 1, std::min(most_parts, depth));
    const int waves = divide_up(blocks * parts, queue.multiprocessors);
    const int cost = waves * (panels * divide_up(depth, parts) + kWaveCost) + parts * kPartCost;
    if (cost < least_cost) {
      least_cost = cost;
      best = {tile, panels, parts,
              tile == kMostProductTokens ? queue.shared_bytes_per_block : kLoneBlockBytes};
    }
  }
  return best;
}

// Twice the mean, so that most experts are read only once.
int expert_tile_rows(const Queue& queue, int tokens, int mean_rows_per_expert) {
  return block_tokens(queue, std::min(tokens, 2 * mean_rows_per_expert + 2));
}

// These blocks are many and short, so several share a multiprocessor and hide each other's start.
ProductShape expert_product_shape(const Queue& queue, const Grouping& grouping, int outputs) {
  const bool are_few = grouping.tile_count * divide_up(outputs, kPanelRows) <= queue.multiprocessors;
  const int shared_bytes =
      grouping.tile_rows == kMostProductTokens ? queue.shared_bytes_per_block : kSharingBlockBytes;
  return {grouping.tile_rows, are_few ? 1 : 2, 1, shared_bytes};
}

}  // namespace stoker::cuda
