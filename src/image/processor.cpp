#include "image/processor.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace stoker {
namespace {

constexpr int kMostAspectRatio = 200;
constexpr int kLongestTiledSide = 4096;

// The arithmetic is Python's in each step, since a size that is off by one gives other tokens.
ImageSize in_whole_tokens(ImageSize size, const ImageProcessor& processor) {
  if (std::max(size.width, size.height) > int64_t{kMostAspectRatio} * std::min(size.width, size.height)) {
    fail("has {} by {} pixels, and this model takes no image with one side over {} times the other",
         size.width, size.height, kMostAspectRatio);
  }
  const int side = processor.token_side();
  const auto with_sides = [&](auto tokens_along) {
    return ImageSize{side * static_cast<int>(tokens_along(size.width)),
                     side * static_cast<int>(tokens_along(size.height))};
  };
  const auto pixels = static_cast<double>(size.pixels());
  const ImageSize nearest = with_sides([&](double length) { return std::nearbyint(length / side); });
  if (nearest.pixels() > processor.max_pixels) {
    const double shrink = std::sqrt(pixels / static_cast<double>(processor.max_pixels));
    return with_sides([&](double length) { return std::max(1.0, std::floor(length / shrink / side)); });
  }
  if (nearest.pixels() >= processor.min_pixels) return nearest;
  const double growth = std::sqrt(static_cast<double>(processor.min_pixels) / pixels);
  return with_sides([&](double length) { return std::ceil(length * growth / side); });
}

// The longer side becomes `longer`. The other keeps the shape, and is then rounded up to a multiple.
ImageSize with_longer_side(ImageSize size, int longer, int multiple) {
  const double ratio = static_cast<double>(size.width) / size.height;
  const auto rounded = [&](double length) {
    return std::max(round_up(static_cast<int>(length), multiple), 1);
  };
  if (size.width >= size.height) return {longer, rounded(longer / ratio)};
  return {rounded(longer * ratio), longer};
}

ImageLayout tiled_layout(ImageSize size, const ImageProcessor::Tiling& tiling) {
  const int side = tiling.tile_side;
  const int longest = std::min(tiling.longest_side, kLongestTiledSide);
  ImageLayout layout{.resizes = {with_longer_side(size, longest, 2)}, .view = {side, side}};
  if (!tiling.splits) return layout;
  const auto [width, height] = with_longer_side(layout.resizes.front(), round_up(longest, side), side);
  const ImageSize tiles{divide_up(width, side), divide_up(height, side)};
  layout.resizes.push_back({tiles.width * side, tiles.height * side});
  if (tiles.pixels() > 1) layout.tiles = tiles;
  return layout;
}

RgbImage crop(const RgbImage& image, int left, int top, ImageSize size) {
  RgbImage part(size);
  for (int y = 0; y < size.height; ++y) std::copy_n(image.at(left, top + y), part.row_bytes(), part.at(0, y));
  return part;
}

}  // namespace

ImageProcessor ImageProcessor::with_tokens(std::optional<int> least, std::optional<int> most) const {
  ImageProcessor bounded = *this;
  const int64_t token_pixels = int64_t{token_side()} * token_side();
  if (least) bounded.min_pixels = *least * token_pixels;
  bounded.max_pixels = most ? *most * token_pixels : std::max(max_pixels, bounded.min_pixels);
  bounded.min_pixels = std::min(bounded.min_pixels, bounded.max_pixels);
  if (bounded.tiling && most && *most < most_tokens()) {
    const int tiles = std::max(*most / most_tokens_per_view() - 1, 1);
    bounded.tiling->longest_side = bounded.tiling->tile_side * static_cast<int>(std::sqrt(tiles));
  }
  return bounded;
}

int ImageProcessor::usual_most_tokens() const {
  return tiling ? layout_of({1, 1}).all_tokens() : static_cast<int>(max_pixels / token_side() / token_side());
}

int ImageProcessor::most_tokens() const { return tiling ? usual_most_tokens() : most_tokens_per_view(); }

int ImageProcessor::most_tokens_per_view() const {
  if (tiling) return layout_of({1, 1}).tokens_per_view();
  const double least = static_cast<double>(min_pixels) / token_side() / token_side();
  const double grown = (std::sqrt(least * kMostAspectRatio) + 1) * (std::sqrt(least / kMostAspectRatio) + 1);
  const double shrunk_to_one_row = std::sqrt((usual_most_tokens() + 1.0) * kMostAspectRatio);
  return std::max(usual_most_tokens(), static_cast<int>(std::ceil(std::max(grown, shrunk_to_one_row))));
}

ImageLayout ImageProcessor::layout_of(ImageSize size) const {
  ImageLayout layout =
      tiling ? tiled_layout(size, *tiling) : ImageLayout{.view = in_whole_tokens(size, *this)};
  layout.tokens = {layout.view.width / token_side(), layout.view.height / token_side()};
  return layout;
}

std::vector<RgbImage> ImageProcessor::views_of(RgbImage image, const ImageLayout& layout) const {
  for (const ImageSize size : layout.resizes) image = resize(std::move(image), size, filter);
  std::vector<RgbImage> views;
  views.reserve(layout.views());
  for (int row = 0; row < layout.tiles.height; ++row) {
    for (int column = 0; column < layout.tiles.width; ++column)
      views.push_back(crop(image, column * layout.view.width, row * layout.view.height, layout.view));
  }
  views.push_back(resize(std::move(image), layout.view, filter));
  return views;
}

}  // namespace stoker
