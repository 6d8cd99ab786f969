#pragma once

#include <string_view>

#include "image/image.h"

// A camera stores its pixels as the sensor saw them, and notes in EXIF how it was held. EXIF that is damaged
// counts as absent, as it does in viewers. All functions take any bytes.
namespace stoker {

// How to read the stored pixels so that they come out upright.
struct Orientation {
  bool swaps_axes = false;  // A stored column becomes a row.
  bool from_right = false;  // These two are of the stored image.
  bool from_bottom = false;

  ImageSize upright(ImageSize stored) const {
    return swaps_axes ? ImageSize{stored.height, stored.width} : stored;
  }
  RgbImage upright(RgbImage stored) const;
};

Orientation read_orientation(std::string_view exif);

// Empty if the file has none.
std::string_view find_jpeg_exif(std::string_view file);
std::string_view find_png_exif(std::string_view file);

}  // namespace stoker
