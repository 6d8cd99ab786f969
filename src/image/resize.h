#pragma once

#include "image/image.h"

namespace stoker {

enum class ResizeFilter { kBilinear, kBicubic, kLanczos };

// Gives the same bytes as Pillow 13, which transformers' image processors follow. So it takes the two
// directions in Pillow's order, rounds to bytes in between, and widens the filter where it shrinks.
RgbImage resize(RgbImage image, ImageSize size, ResizeFilter filter);

}  // namespace stoker
