#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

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
  int depth_of_part(int parts) const { return divide_up(depth(), parts); }

  int blocks(int tile, int panels) const {
    int rows_of_blocks = 0;
    for (const Weights& segment : segments) rows_of_blocks += divide_up(segment.rows, panels * kPanelRows);
    return rows_of_blocks * divide_up(tokens, tile);
  }

  int64_t waves(int tile, int panels, int parts) const {
    return divide_up(blocks(tile, panels) * parts, queue.multiprocessors);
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

  int panels_within(int shared_bytes, int tile, int stages = 3) const {
    int panels = most_product_panels(tile, queue.is_hopper);
    for (const Weights& segment : segments) {
      const int room =
          (shared_bytes - table_bytes(segment.type)) / stages - tile * kPanelDepth * 2 - kStageBarrierBytes;
      panels = std::min(panels, room / panel_bytes(segment));
    }
    return panels;
  }
};

// The cheapest of the shapes that were considered, and of equals that with the most panels.
struct Choice {
  ProductShape shape{};
  int64_t cost = INT64_MAX;

  void consider(const Choice& other) {
    if (std::pair(other.cost, -other.shape.panels) < std::pair(cost, -shape.panels)) *this = other;
  }
};

// Narrow blocks are bound by reading and unpacking the weights. Costs are in the time for adding one part.
Choice choose_narrow(const Product& product, int parts) {
  constexpr int kPanelCost = 2;
  constexpr int kWaveCost = 24;
  const Queue& queue = product.queue;
  const int tile = narrow_tokens(product.tokens);
  // Without the copy engine, a large block's fetching warps cannot keep up with its others. Two small blocks
  // on a multiprocessor have twice as many, which pays where there are blocks enough.
  const bool are_paired = !queue.is_hopper && product.panels_within(kPairedBlockBytes, tile) >= 2 &&
                          product.blocks(tile, 2) >= 2 * queue.multiprocessors;
  const int start = are_paired ? kWaveCost / 4 : kWaveCost;  // Mostly hidden behind the other block.
  Choice best;
  for (int panels = are_paired ? 2 : product.most_panels(tile); panels >= 2; --panels) {
    const int64_t waves = product.waves(tile, panels, parts);
    // With several waves, most blocks start when the input is ready, and a throttle would only slow them.
    best.consider({{.tokens = tile,
                    .panels = panels,
                    .parts = parts,
                    .shared_bytes = are_paired ? kPairedBlockBytes : kLoneBlockBytes,
                    .is_throttled = waves == 1},
                   waves * (kPanelCost * panels * product.depth_of_part(parts) + start) + parts});
  }
  return best;
}

// Without warpgroups, each warp reads every token of the block for itself. Costs are in a third of the time
// that one token takes with one panel.
Choice choose_flexible(const Product& product, int parts) {
  constexpr int kPanelCost = 3;
  constexpr int kFetchCost = 5;         // Of a token.
  constexpr int kUnpackingTokens = 20;  // Take as long as all that does not depend on the tokens.
  constexpr int kWaveCost = 2200;
  constexpr int kSumsPerCost = 500;
  // A ring of two stages has room for more panels, but waits for memory unless the stages are long.
  constexpr int kLeastTokensForTwoStages = 56;
  constexpr int kTwoStageCost = 100;
  const int shared_bytes = product.queue.shared_bytes_per_block;
  Choice best;
  for (int tile = kLeastFlexibleTokens; tile <= kMostFlexibleTokens; tile += kLeastProductTokens) {
    const int with_three = product.most_panels(tile);
    const int most = tile < kLeastTokensForTwoStages
                         ? with_three
                         : product.panels_within(shared_bytes, tile, /*stages=*/2);
    for (int panels = 2; panels <= most; ++panels) {
      const int stage = (tile + kUnpackingTokens) * (panels * kPanelCost + kFetchCost) +
                        (panels > with_three ? kTwoStageCost : 0);
      best.consider({{tile, panels, parts, kLoneBlockBytes},
                     product.waves(tile, panels, parts) * (product.depth_of_part(parts) * stage + kWaveCost) +
                         parts * product.sums() / kSumsPerCost});
    }
  }
  return best;
}

// Wide blocks take time for each token. Costs are in a block's time for one token and one panel's depth.
Choice choose_wide(const Product& product, int parts) {
  constexpr int kWeightsCost = 40;
  constexpr int kWaveCost = 400;
  constexpr int kSumsPerCost = 2800;  // That are written, and read by the next kernel.
  Choice best;
  for (const int tile : kProductWidths) {
    if (tile <= kMostNarrowTokens) continue;
    const int panels = most_product_panels(tile, product.queue.is_hopper);
    if (product.panels_within(product.queue.shared_bytes_per_block, tile) < panels) break;
    best.consider({{tile, panels, parts, product.queue.shared_bytes_per_block},
                   product.waves(tile, panels, parts) *
                           (product.depth_of_part(parts) * (tile + kWeightsCost) + kWaveCost) +
                       parts * product.sums() / kSumsPerCost});
  }
  return best;
}

Choice choose_side_by_side(const Product& product, int parts) {
  if (product.queue.is_hopper)
    return (product.tokens > kMostNarrowTokens ? choose_wide : choose_narrow)(product, parts);
  return (round_up(product.tokens, kLeastProductTokens) >= kLeastFlexibleTokens
              ? choose_flexible
              : choose_narrow)(product, parts);
}

// Each segment must fill the card alone.
Choice choose_in_turn(const Product& product, int parts) {
  Choice all{.cost = 0};
  for (const Weights& segment : product.segments) {
    const Choice own = choose_side_by_side({product.queue, product.tokens, {&segment, 1}}, parts);
    all = {own.shape, all.cost + own.cost};
  }
  return all;
}

}  // namespace

ProductShape product_shape(const Queue& queue, int tokens, std::span<const Weights> segments,
                           PartsRange range) {
  const Product product{queue, tokens, segments};
  Choice best;
  for (int parts = range.least; parts <= std::min(range.most, product.depth()); ++parts)
    best.consider((queue.overlaps_launches ? choose_side_by_side : choose_in_turn)(product, parts));
  return best.shape;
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
