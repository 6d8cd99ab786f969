#pragma once

#include "image/image.h"

namespace stoker {

enum class ResizeFilter { kBilinear, kBicubic, kLanczos };

// Gives the same bytes as Pillow, which transformers' image processors follow. So it goes along the rows
// first, rounds to bytes in between, and widens the filter where it shrinks.
RgbImage resize(RgbImage image, ImageSize size, ResizeFilter filter);

}  // namespace stoker
