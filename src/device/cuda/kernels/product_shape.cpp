#include <algorithm>
#include <bit>
#include <climits>
#include <cstdint>

#include "base/arithmetic.h"
#include "device/cuda/kernels/product.h"

namespace stoker::cuda {
namespace {

// Over half of an H100 multiprocessor's, or two blocks would share one while others idle. What is left lets
// the small kernels in between start early.
constexpr int kLoneBlockBytes = 148 << 10;
constexpr int kSharingBlockBytes = 100 << 10;
constexpr int kPairedBlockBytes = 48 << 10;  // Two fit the multiprocessor of any card.

int narrow_tokens(int tokens) {
  return std::clamp<int>(static_cast<int>(std::bit_ceil<unsigned>(tokens)), kLeastProductTokens,
                         kMostNarrowTokens);
}

struct Product {
  const Queue& queue;
  int tokens;
  std::span<const Weights> segments;

  int depth() const { return divide_up(segments.front().inputs, kPanelDepth); }

  int blocks(int tile, int panels) const {
    int rows_of_blocks = 0;
    for (const Weights& segment : segments) rows_of_blocks += divide_up(segment.rows, panels * kPanelRows);
    return rows_of_blocks * divide_up(tokens, tile);
  }

  int64_t sums() const {
    int64_t outputs = 0;
    for (const Weights& segment : segments) outputs += segment.rows;
    return outputs * tokens;
  }

  static int panel_bytes(const Weights& segment) {
    // In shared memory, row-major FP8 with its scales takes nine bits a weight.
    return segment.is_fp8_table() ? kPanelRows * kPanelDepth * 9 / 8
                                  : kStripsPerPanel * strip_bytes(segment.type);
  }

  // So that the ring has three stages. Two stages of two panels always fit.
  int most_panels(int tile) const { return std::max(panels_within(queue.shared_bytes_per_block, tile), 2); }

  int panels_within(int shared_bytes, int tile) const {
    int panels = most_product_panels(tile);
    for (const Weights& segment : segments) {
      const int room = (shared_bytes - table_bytes(segment.type)) / 3 - tile * kPanelDepth * 2;
      panels = std::min(panels, room / panel_bytes(segment));
    }
    return panels;
  }
};

// Narrow blocks are bound by reading and unpacking the weights. Costs are in the time for adding one part.
ProductShape narrow_shape(const Product& product, PartsRange range) {
  constexpr int kPanelCost = 2;
  constexpr int kWaveCost = 24;
  const Queue& queue = product.queue;
  int tile = narrow_tokens(product.tokens);
  if (tile == kMostNarrowTokens && !queue.is_hopper)
    tile = round_up(divide_up(product.tokens, divide_up(product.tokens, tile)), kTokenStep);
  // Without the copy engine, a large block's fetching warps cannot keep up with its others. Two small blocks
  // on a multiprocessor have twice as many, which pays where there are blocks enough.
  const bool are_paired = !queue.is_hopper && product.panels_within(kPairedBlockBytes, tile) >= 2 &&
                          product.blocks(tile, 2) >= 2 * queue.multiprocessors;
  ProductShape best{};
  int least_cost = INT_MAX;
  for (int panels = are_paired ? 2 : product.most_panels(tile); panels >= 2; --panels) {
    for (int parts = range.least; parts <= range.most; ++parts) {
      const int waves = divide_up(product.blocks(tile, panels) * parts, queue.multiprocessors);
      const int start = are_paired ? kWaveCost / 4 : kWaveCost;  // Mostly hidden behind the other block.
      const int cost = waves * (kPanelCost * panels * divide_up(product.depth(), parts) + start) + parts;
      if (cost >= least_cost) continue;
      least_cost = cost;
      best = {tile, panels, parts, are_paired ? kPairedBlockBytes : kLoneBlockBytes};
    }
  }
  return best;
}

// Wide blocks take time for each token. Costs are in a block's time for one token and one panel's depth.
ProductShape wide_shape(const Product& product, PartsRange range) {
  constexpr int kWeightsCost = 40;
  constexpr int kWaveCost = 400;
  constexpr int kSumsPerCost = 2800;  // That are written, and read by the next kernel.
  ProductShape best{};
  int64_t least_cost = INT64_MAX;
  for (const int tile : kProductWidths) {
    if (tile <= kMostNarrowTokens) continue;
    const int panels = most_product_panels(tile);
    if (product.panels_within(product.queue.shared_bytes_per_block, tile) < panels) break;
    for (int parts = range.least; parts <= range.most; ++parts) {
      const int64_t waves = divide_up(product.blocks(tile, panels) * parts, product.queue.multiprocessors);
      const int64_t cost = waves * (divide_up(product.depth(), parts) * (tile + kWeightsCost) + kWaveCost) +
                           parts * product.sums() / kSumsPerCost;
      if (cost >= least_cost) continue;
      least_cost = cost;
      best = {tile, panels, parts, product.queue.shared_bytes_per_block};
    }
  }
  return best;
}

}  // namespace

ProductShape product_shape(const Queue& queue, int tokens, std::span<const Weights> segments,
                           PartsRange parts) {
  const Product product{queue, tokens, segments};
  parts.most = std::min(parts.most, product.depth());
  return queue.is_hopper && tokens > kMostNarrowTokens ? wide_shape(product, parts)
                                                       : narrow_shape(product, parts);
}

// Twice the mean, so that most experts are read only once.
int expert_tile_rows(const Queue& queue, int tokens, int mean_rows_per_expert) {
  const int rows = std::min(tokens, 2 * mean_rows_per_expert + 2);
  return queue.is_hopper && rows > kMostNarrowTokens ? kMostExpertTokens : narrow_tokens(rows);
}

// These blocks are many and short, so several share a multiprocessor and hide each other's start.
ProductShape expert_product_shape(const Queue& queue, const Grouping& grouping, int outputs) {
  const bool are_few = grouping.tile_count * divide_up(outputs, kPanelRows) <= queue.multiprocessors;
  const int shared_bytes =
      grouping.tile_rows > kMostNarrowTokens ? queue.shared_bytes_per_block : kSharingBlockBytes;
  return {grouping.tile_rows, are_few ? 1 : 2, 1, shared_bytes};
}

}  // namespace stoker::cuda
