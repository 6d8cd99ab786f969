#pragma once

#include <string_view>

#include "image/image.h"

// What decode.cpp needs of each format. Sizes and pixels are as stored, before any rotation. The functions
// throw Error with the library's own words.
namespace stoker::codecs {

struct StoredHeader {
  ImageSize size;
  std::string_view exif;  // Within the file; empty if it has none.
};

StoredHeader read_png_header(std::string_view file);
StoredHeader read_jpeg_header(std::string_view file);
StoredHeader read_webp_header(std::string_view file);

// `size` is the header's.
RgbImage decode_png(std::string_view file, ImageSize size);
RgbImage decode_jpeg(std::string_view file, ImageSize size);
RgbImage decode_webp(std::string_view file, ImageSize size);

}  // namespace stoker::codecs
