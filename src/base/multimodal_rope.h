#pragma once

#include <cstdint>

// Multimodal RoPE (M-RoPE) gives each token a position on three axes. They are equal for text. The tokens of
// an image share one time, and count its rows and columns from there.
namespace stoker {

// How many rotated pairs turn with the row and with the column. Pairs take the axes in turn (time, row,
// column) for as long as each has pairs left, and the rest turn with time.
struct RopeSections {
  int rows = 0;
  int columns = 0;

  bool operator==(const RopeSections&) const = default;
};

// From a token's index in its sequence to its position on each axis. All are zero before the first image.
struct RopeOffsets {
  int32_t time = 0;
  int32_t row = 0;
  int32_t column = 0;

  [[gnu::always_inline]] constexpr int of_pair(int pair, RopeSections sections) const {
    if (pair % 3 == 1 && pair < 3 * sections.rows) return row;
    return pair % 3 == 2 && pair < 3 * sections.columns ? column : time;
  }

  bool operator==(const RopeOffsets&) const = default;
};

}  // namespace stoker
