#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "image/image.h"
#include "image/resize.h"

namespace stoker {

// The views of one image that a vision encoder gets, each on its own: any tiles in reading order, and then
// the whole image at the size of a tile.
struct ImageLayout {
  std::vector<ImageSize> resizes;  // One after the other. The tiles are cut from the last.
  ImageSize view;
  ImageSize tiles;   // Across and down. None where one view holds the image.
  ImageSize tokens;  // Of each view, likewise.

  int views() const { return static_cast<int>(tiles.pixels()) + 1; }
  int tokens_per_view() const { return static_cast<int>(tokens.pixels()); }
  int all_tokens() const { return views() * tokens_per_view(); }
  int64_t view_bytes() const { return view.pixels() * RgbImage::kChannels * views(); }  // Of all.
};

// How a model wants its images resized, as its image processor in transformers does it.
struct ImageProcessor {
  // Idefics3's way: the longest side is set, and the image is stretched to whole tiles.
  struct Tiling {
    int tile_side = 0;
    int longest_side = 0;
    bool splits = true;  // Otherwise there is only the view of the whole.
  };

  int patch_size = 0;
  int merge = 0;  // Patches on a side of the square that becomes a token.
  ResizeFilter filter = ResizeFilter::kBicubic;
  std::optional<Tiling> tiling;
  // Without tiling, Qwen's way: one view of whole tokens, in the image's own shape and within these bounds.
  int64_t min_pixels = 0;
  int64_t max_pixels = 0;

  int token_side() const { return patch_size * merge; }

  // The same with other bounds on an image's tokens. Tiling has no lower one.
  ImageProcessor with_tokens(std::optional<int> least, std::optional<int> most) const;

  int usual_most_tokens() const;  // As `with_tokens` counts.
  // No layout exceeds these. They are above the usual most where rounding a narrow image's sides can pass it.
  int most_tokens() const;
  int most_tokens_per_view() const;

  ImageLayout layout_of(ImageSize size) const;  // Throws Error, worded as in decode.h.
  std::vector<RgbImage> views_of(RgbImage image, const ImageLayout& layout) const;
};

}  // namespace stoker
