#pragma once

#include <cstdint>

#include "device/view.h"

// The arguments of the operations that only a vision encoder uses, under the rules of operations.h.
namespace stoker {

// The patches of one image. As rows of a table they come square by square, `merge` patches a side, so that
// those which become one token follow each other. Squares, and the patches in each, are in reading order.
struct PatchGrid {
  struct Place {
    int row;
    int column;
  };

  int rows;  // Both are multiples of `merge`.
  int columns;
  int merge;

  [[gnu::always_inline]] constexpr int count() const { return rows * columns; }

  [[gnu::always_inline]] constexpr Place place_of(int patch) const {
    const int square = patch / (merge * merge);
    const int within = patch % (merge * merge);
    const int across = columns / merge;
    return {square / across * merge + within / merge, square % across * merge + within % merge};
  }
};

constexpr int kColorChannels = 3;

// out = pixel * scale + offset, with a row for each patch.
struct ExtractPatchesArgs {
  const uint8_t* pixels;  // [grid.rows * patch_size, grid.columns * patch_size, kColorChannels]
  PatchGrid grid;
  int patch_size;
  int frames;  // An encoder that also takes video sees an image as so many equal frames.
  float scale[kColorChannels];
  float offset[kColorChannels];
  Activations out;  // [patches, kColorChannels * frames * patch_size * patch_size]

  [[gnu::always_inline]] constexpr float value(PatchGrid::Place patch, int column) const {
    const int channel = column / (frames * patch_size * patch_size);
    const int y = patch.row * patch_size + column / patch_size % patch_size;
    const int x = patch.column * patch_size + column % patch_size;
    const uint8_t pixel = pixels[(int64_t{y} * grid.columns * patch_size + x) * kColorChannels + channel];
    return static_cast<float>(pixel) * scale[channel] + offset[channel];
  }
};

// Stretches a square grid of learnt position embeddings over the patches: bilinearly, with aligned corners.
struct ResamplePositionsArgs {
  // The two rows or columns of the table around one of the grid, and the weight of the second.
  struct Neighbours {
    int low;
    int high;
    float share;
  };

  const float* table;  // [side, side, width]
  int side;
  PatchGrid grid;
  View<float> out;  // [patches, width]

  [[gnu::always_inline]] constexpr Neighbours around(int index, int count) const {
    const int steps = count > 1 ? count - 1 : 1;
    const int low = index * (side - 1) / steps;
    return {low, low + 1 < side ? low + 1 : low,
            static_cast<float>(index * (side - 1) % steps) / static_cast<float>(steps)};
  }

  [[gnu::always_inline]] constexpr const float* entry(int row, int column) const {
    return table + (int64_t{row} * side + column) * out.columns;
  }
};

// Adds the bias, and applies 2-D RoPE to queries and keys. Dimension i of a head turns with i + head_dim / 2.
// The first half of these pairs goes by the patch's row, and the second by its column.
struct RotatePatchesArgs {
  PartialSums qkv;    // [patches, 3 * heads * head_dim]: all queries, then keys, then values
  const float* bias;  // One per column.
  int head_dim;
  const float* frequencies;  // [head_dim / 4], for either axis
  PatchGrid grid;
  Activations out;  // Like `qkv`.

  [[gnu::always_inline]] constexpr float angle(PatchGrid::Place patch, int pair) const {
    const int per_axis = head_dim / 4;
    return static_cast<float>(pair < per_axis ? patch.row : patch.column) * frequencies[pair % per_axis];
  }
};

}  // namespace stoker
