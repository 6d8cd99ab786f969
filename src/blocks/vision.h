#pragma once

#include <array>
#include <vector>

#include "blocks/encoder.h"

// The first and last block of a vision encoder. Those of encoder.h lie between them. A batch is one image,
// with a row for each patch.
namespace stoker {

// Of each channel, for pixels between 0 and 1.
struct PixelStatistics {
  std::array<float, kColorChannels> mean{};
  std::array<float, kColorChannels> deviation{};
};

// From pixels to the residual: a convolution whose stride is its size, and learnt positions. Its bias is left
// to the next LayerNorm.
struct PatchEmbedding {
  // [width, channels * frames * patch_size^2] each. A file may have one for each frame, and their outputs add
  // up.
  std::vector<MatrixWeight> kernels;
  VectorWeight positions;  // [side * side, width]
  int side = 0;
  int patch_size = 0;
  PixelStatistics statistics;

  Scratch patches;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

// Joins the rows of each square of patches, and projects them to the language model's width. It leaves one
// row of floats for each token in `output`.
struct PatchMerger {
  int patches_per_token = 0;
  std::vector<Dense> projections;

  Scratch embeddings;

  int width() const { return projections.back().matrix.outputs(); }

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

}  // namespace stoker
