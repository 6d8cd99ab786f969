#pragma once

#include <algorithm>
#include <cstddef>

#include "device/device.h"

// The workspaces that do not depend on the card, so that a build without CUDA can plan with them too.
namespace stoker::cuda {

constexpr int kMaxSparseDim = 256;  // Of a head, in attention and in the indexer.
constexpr int kSparseHeadsPerBlock = 16;
constexpr int kMostSparsePieces = 264;  // Blocks that leave a partial result: two for each of an H100's SMs.

// A row of scores is read four at a time.
constexpr int score_columns(const IndexShape& shape, int length) {
  return round_up(length / shape.group_tokens + 1, 4);
}

// It holds the indexer's scores, and then attention's partial results. The scores of a long prompt are
// computed for some of its rows at a time.
inline size_t sparse_workspace_bytes(const WorkLimits& limits) {
  constexpr size_t kMostScores = size_t{16} << 20;
  constexpr size_t kPartials = size_t{kMostSparsePieces} * kSparseHeadsPerBlock * (kMaxSparseDim + 4);
  return sizeof(float) * largest_need(limits.indexers, [&](const IndexShape& shape) {
           const size_t row = score_columns(shape, limits.context_length);
           return std::max({kPartials, row, std::min(kMostScores, row * limits.tokens)});
         });
}

// What DeltaNet keeps of a prompt's token in one head, on its way through tiles or through the scan.
constexpr size_t kTiledTokenBytes = 1040;
constexpr size_t kScannedTokenBytes = 1568;

inline size_t recurrence_workspace_bytes(const WorkLimits& limits) {
  return (limits.is_batch_invariant ? kScannedTokenBytes : kTiledTokenBytes) * limits.tokens *
         largest_need(limits.recurrence, &DeltaNetShape::value_heads);
}

constexpr size_t kStreamsWorkspaceBytes = size_t{5} << 18;

inline size_t streams_workspace_bytes(const WorkLimits& limits) {
  return limits.residual_streams > 1 ? kStreamsWorkspaceBytes : 0;
}

}  // namespace stoker::cuda
