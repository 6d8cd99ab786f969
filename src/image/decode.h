#pragma once

#include <cstdint>
#include <string_view>

#include "image/image.h"

// PNG, JPEG and WebP files, told apart by their content. The messages of errors go on from a name for the
// file: "is not a PNG, JPEG or WebP file".
namespace stoker {

constexpr int64_t kMostImagePixels = 64'000'000;
constexpr int kMostImageSide = 65'535;

struct ImageHeader {
  std::string_view media_type;
  ImageSize size;           // Upright, as EXIF says.
  uint64_t decoding_bytes;  // An upper estimate of the memory that `decode_image` takes.
};

// Decodes no pixel. Throws Error, also for an image past the limits.
ImageHeader read_image_header(std::string_view file);

// Upright, and on white where it is transparent. Of an animation, the first frame. Throws Error.
RgbImage decode_image(std::string_view file);

}  // namespace stoker
