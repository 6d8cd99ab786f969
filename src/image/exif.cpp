#include "image/exif.h"

#include <algorithm>
#include <array>

namespace stoker {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kExifPrefix = "Exif\0\0"sv;

// Zero if it does not lie within the bytes.
size_t number_at(std::string_view bytes, size_t offset, size_t length, bool is_big_endian = true) {
  if (offset + length > bytes.size()) return 0;
  size_t number = 0;
  for (size_t i = 0; i < length; ++i)
    number = number << 8 | static_cast<uint8_t>(bytes[offset + (is_big_endian ? i : length - 1 - i)]);
  return number;
}

}  // namespace

RgbImage Orientation::upright(RgbImage stored) const {
  if (!swaps_axes && !from_right && !from_bottom) return stored;
  const auto [width, height] = stored.size;
  RgbImage image(upright(stored.size));
  for (int y = 0; y < image.size.height; ++y) {
    for (int x = 0; x < image.size.width; ++x) {
      const int column = swaps_axes ? y : x;
      const int row = swaps_axes ? x : y;
      std::copy_n(stored.at(from_right ? width - 1 - column : column, from_bottom ? height - 1 - row : row),
                  RgbImage::kChannels, image.at(x, y));
    }
  }
  return image;
}

// EXIF is a TIFF file: a byte order, the offset of a directory, and there a count and entries of 12 bytes.
Orientation read_orientation(std::string_view exif) {
  constexpr size_t kOrientationTag = 0x0112;
  constexpr size_t kEntryBytes = 12;
  constexpr std::array<Orientation, 8> kByValue{{{false, false, false},
                                                 {false, true, false},
                                                 {false, true, true},
                                                 {false, false, true},
                                                 {true, false, false},
                                                 {true, false, true},
                                                 {true, true, true},
                                                 {true, true, false}}};
  if (exif.starts_with(kExifPrefix)) exif.remove_prefix(kExifPrefix.size());
  if (!exif.starts_with("MM") && !exif.starts_with("II")) return {};
  const auto number = [&](size_t offset, size_t length) {
    return number_at(exif, offset, length, exif[0] == 'M');
  };
  const size_t directory = number(4, 4);
  for (size_t index = 0; index < number(directory, 2); ++index) {
    const size_t entry = directory + 2 + index * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const bool is_long = number(entry + 2, 2) == 4;
    const size_t value = number(entry + 8, is_long ? 4 : 2);
    return value >= 1 && value <= kByValue.size() ? kByValue[value - 1] : Orientation{};
  }
  return {};
}

// Each segment has a marker of two bytes, and then a length that counts itself.
std::string_view find_jpeg_exif(std::string_view file) {
  constexpr size_t kFill = 0xffff;
  constexpr size_t kStartOfScan = 0xffda;
  constexpr size_t kApp1 = 0xffe1;
  for (size_t at = 2; at + 4 <= file.size() && file[at] == '\xff';) {
    const size_t marker = number_at(file, at, 2);
    if (marker == kStartOfScan) break;
    const size_t length = std::max<size_t>(number_at(file, at + 2, 2), 2);
    const std::string_view content = file.substr(at + 4, length - 2);
    if (marker == kApp1 && content.starts_with(kExifPrefix)) return content;
    at += marker == kFill ? 1 : 2 + length;
  }
  return {};
}

// Each chunk has a length, a type, its content and a checksum. This one may follow the pixels, where libspng
// would find it only after decoding them.
std::string_view find_png_exif(std::string_view file) {
  for (size_t at = 8; at + 8 <= file.size(); at += 12 + number_at(file, at, 4)) {
    if (file.substr(at + 4, 4) == "eXIf") return file.substr(at + 8, number_at(file, at, 4));
  }
  return {};
}

}  // namespace stoker
