#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace stoker {

struct ImageSize {
  int width = 0;
  int height = 0;

  int64_t pixels() const { return int64_t{width} * height; }
  bool operator==(const ImageSize&) const = default;
};

// Row by row, with a byte each for red, green and blue.
struct RgbImage {
  static constexpr int kChannels = 3;

  explicit RgbImage(ImageSize of_size) : size(of_size), bytes(kChannels * of_size.pixels()) {}

  size_t row_bytes() const { return size_t{kChannels} * size.width; }
  uint8_t* at(int x, int y) { return bytes.data() + y * row_bytes() + ptrdiff_t{kChannels} * x; }
  const uint8_t* at(int x, int y) const { return bytes.data() + y * row_bytes() + ptrdiff_t{kChannels} * x; }

  ImageSize size;
  std::vector<uint8_t> bytes;
};

}  // namespace stoker
