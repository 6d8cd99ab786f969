#pragma once

#include "base/arithmetic.h"
#include "base/index_range.h"
#include "device/cuda/kernels/reduce.cuh"

// Shares attention out between blocks. It happens on the GPU because a graph has a fixed grid while the
// lengths change, and it is hidden behind the kernel before.
//
// The queries of one KV head are the sequence's tokens times the heads of its group. A block takes one tile
// of them against one piece of the keys. A sequence gets blocks in proportion to its work. If those are more
// than its tiles, its keys are cut into several pieces, whose results a second kernel joins.
namespace stoker::cuda {

__device__ inline int first_visible(int position, int window) {
  return window > 0 ? max(0, position - window + 1) : 0;
}

// Batch-invariant attention cuts keys only between segments, which have fixed positions. Further on they get
// longer, 16 to each doubling of the position, so that a long context has few of them.
constexpr int kLeastSegmentRounds = 4;
constexpr int kSegmentsPerDoubling = 16;

__device__ inline int segment_of(int round) {
  const int doublings = 32 - __clz(round / (2 * kSegmentsPerDoubling * kLeastSegmentRounds));
  return doublings * kSegmentsPerDoubling + (round >> doublings) / kLeastSegmentRounds;
}

__device__ inline int first_round_of(int segment) {
  const int doublings = max(segment / kSegmentsPerDoubling - 1, 0);
  return (segment - doublings * kSegmentsPerDoubling) * kLeastSegmentRounds << doublings;
}

// Those in which any of the sequence's rows sees a key. A round has `keys` of them.
__device__ inline IndexRange segments_of(const SequenceRows& sequence, int window, int keys) {
  const int first = segment_of(first_visible(sequence.length - sequence.rows, window) / keys);
  return {first, segment_of(max(sequence.length - 1, 0) / keys) + 1 - first};
}

struct AttentionPlan {
  const SequenceRows* sequences;
  int sequence_count;
  int queries;  // Of a block.
  int keys;     // Of a round.
  int group;    // Query heads per KV head.
  int window;
  int least_rounds;  // In a piece.
  // Blocks to share out for each KV head; with 0, nothing is cut. The second number applies where its pieces
  // are so long that joining them costs next to nothing.
  int blocks;
  int blocks_if_long;
  // If not 0, a sequence that is cut has a partial result for each segment, and there is room for so many.
  int segment_partials = 0;
};

struct AttentionWork {
  SequenceRows sequence;  // No rows: this block has nothing to do.
  int query_tile;
  int piece;
  int pieces;
  int first_partial;  // Of the sequence, whose partial results are [tokens, pieces or segments].
};

// By a whole warp. SingleRows promises that no sequence has more than one.
template <bool SingleRows>
__device__ AttentionWork find_work(const AttentionPlan& plan, int block) {
  constexpr int kLongPieceRounds = 16;
  const int lane = threadIdx.x % kWarpSize;
  const auto sequence_at = [&](int index) {
    return index < plan.sequence_count ? plan.sequences[index] : SequenceRows{};
  };
  const auto tiles_of = [&](const SequenceRows& s) { return divide_up(s.rows * plan.group, plan.queries); };
  const auto rounds_of = [&](const SequenceRows& s) {
    return divide_up(plan.window > 0 ? min(s.length, plan.window + s.rows) : s.length, plan.keys);
  };

  int all_rounds = 0;
  int most_rounds = 0;
  if (plan.blocks > 0) {
#pragma unroll 4
    for (int first = 0; first < plan.sequence_count; first += kWarpSize) {
      const SequenceRows sequence = sequence_at(first + lane);
      all_rounds += tiles_of(sequence) * rounds_of(sequence);
      most_rounds = max(most_rounds, rounds_of(sequence));
    }
    all_rounds = reduce_lanes(all_rounds, Add{});
    most_rounds = reduce_lanes(most_rounds, Max{});
  }
  const auto pieces_of = [&](const SequenceRows& s) {
    if (all_rounds == 0) return 1;
    const int rounds = rounds_of(s);
    const int many = rounds * plan.blocks_if_long / all_rounds;
    const int few = min(rounds * plan.blocks / all_rounds, divide_up(rounds, plan.least_rounds));
    return max(1, rounds >= many * kLongPieceRounds ? many : few);
  };

  // In a crowd of like lengths nothing is cut, and the search below would outlast the attention itself.
  if (SingleRows && most_rounds * plan.blocks_if_long < 2 * all_rounds) {
    const int tiles = divide_up(plan.group, plan.queries);
    return {sequence_at(block / tiles), block % tiles, 0, 1, 0};
  }

  int partials_before = 0;
  for (int first = 0; first < plan.sequence_count; first += kWarpSize) {
    const SequenceRows sequence = sequence_at(first + lane);
    int pieces = pieces_of(sequence);
    const bool is_segmented = plan.segment_partials > 0;
    const int partials =
        pieces > 1
            ? sequence.rows * (is_segmented ? segments_of(sequence, plan.window, plan.keys).count : pieces)
            : 0;
    const int partials_through = partials_before + scan_lanes(partials);
    if (is_segmented && partials_through > plan.segment_partials) pieces = 1;
    const int blocks_through = scan_lanes(tiles_of(sequence) * pieces);
    if (const unsigned owners = __ballot_sync(kAllLanes, block < blocks_through); owners != 0) {
      const int owner = __ffs(owners) - 1;
      // Counted from the end, so that the tiles with the most keys start first.
      const int index = __shfl_sync(kAllLanes, blocks_through, owner) - 1 - block;
      const int owner_pieces = __shfl_sync(kAllLanes, pieces, owner);
      return {plan.sequences[first + owner], index / owner_pieces, index % owner_pieces, owner_pieces,
              __shfl_sync(kAllLanes, partials_through - partials, owner)};
    }
    block -= __shfl_sync(kAllLanes, blocks_through, kWarpSize - 1);
    partials_before = __shfl_sync(kAllLanes, partials_through, kWarpSize - 1);
  }
  return {};
}

}  // namespace stoker::cuda
