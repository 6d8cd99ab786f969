#include "image/decode.h"

#include "base/error.h"
#include "base/units.h"
#include "image/codecs.h"
#include "image/exif.h"

namespace stoker {
namespace {

struct ImageFormat {
  std::string_view name;
  std::string_view media_type;
  int bytes_per_pixel;  // At the peak of decoding, with the library's own buffers.
  codecs::StoredHeader (*read_header)(std::string_view file);
  RgbImage (*decode)(std::string_view file, ImageSize size);
};

constexpr ImageFormat kPng{"PNG", "image/png", 7, codecs::read_png_header, codecs::decode_png};
constexpr ImageFormat kJpeg{"JPEG", "image/jpeg", 12, codecs::read_jpeg_header, codecs::decode_jpeg};
constexpr ImageFormat kWebp{"WebP", "image/webp", 13, codecs::read_webp_header, codecs::decode_webp};

const ImageFormat& image_format_of(std::string_view file) {
  if (file.starts_with("\x89PNG\r\n\x1a\n")) return kPng;
  if (file.starts_with("\xff\xd8\xff")) return kJpeg;
  if (file.starts_with("RIFF") && file.size() >= 12 && file.substr(8, 4) == "WEBP") return kWebp;
  fail("is not a PNG, JPEG or WebP file");
}

auto naming_damage(const ImageFormat& format, auto read) {
  try {
    return read();
  } catch (const Error& error) {
    fail("is a damaged {} file: {}", format.name, error.what());
  }
}

codecs::StoredHeader header_within_limits(const ImageFormat& format, std::string_view file) {
  const codecs::StoredHeader header = naming_damage(format, [&] { return format.read_header(file); });
  const auto [width, height] = header.size;
  if (width <= 0 || height <= 0) fail("is a damaged {} file: it has no pixels", format.name);
  if (width > kMostImageSide || height > kMostImageSide || header.size.pixels() > kMostImagePixels) {
    fail("has {} by {} pixels, and an image may have at most {} in all and {} on a side", width, height,
         format_count(kMostImagePixels), format_count(kMostImageSide));
  }
  return header;
}

}  // namespace

ImageHeader read_image_header(std::string_view file) {
  const ImageFormat& format = image_format_of(file);
  const auto [size, exif] = header_within_limits(format, file);
  return {format.media_type, read_orientation(exif).upright(size),
          static_cast<uint64_t>(format.bytes_per_pixel * size.pixels())};
}

RgbImage decode_image(std::string_view file) {
  const ImageFormat& format = image_format_of(file);
  const codecs::StoredHeader header = header_within_limits(format, file);
  return read_orientation(header.exif).upright(naming_damage(format, [&] {
    return format.decode(file, header.size);
  }));
}

}  // namespace stoker
