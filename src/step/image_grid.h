#pragma once

#include <algorithm>
#include <span>

#include "base/multimodal_rope.h"

namespace stoker {

// The tokens of an image, in a model whose positions have three axes. However many they are, they advance
// the position only by their longer side.
struct ImageGrid {
  int first_token = 0;
  int rows = 0;
  int columns = 0;
  int offset_before = 0;  // What earlier images add to the index of each token after them: zero or less.

  int offset_after() const { return offset_before + std::max(rows, columns) - rows * columns; }
};

// `grids` are those of the token's sequence, in their order.
inline RopeOffsets rope_offsets_at(std::span<const ImageGrid> grids, int token) {
  const auto later = std::ranges::upper_bound(grids, token, {}, &ImageGrid::first_token);
  if (later == grids.begin()) return {};
  const ImageGrid& grid = *std::prev(later);
  const int within = token - grid.first_token;
  if (within >= grid.rows * grid.columns)
    return {grid.offset_after(), grid.offset_after(), grid.offset_after()};
  const int to_start = grid.offset_before - within;
  return {to_start, to_start + within / grid.columns, to_start + within % grid.columns};
}

}  // namespace stoker
