#include "image/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace stoker {
namespace {

constexpr int kFractionBits = 22;  // As many as leave room in an int for a byte and its overshoot.
constexpr int kOneHalf = 1 << (kFractionBits - 1);

double sinc(double x) { return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x); }

int radius_of(ResizeFilter filter) {
  if (filter == ResizeFilter::kBilinear) return 1;
  return filter == ResizeFilter::kBicubic ? 2 : 3;
}

double weight_at(ResizeFilter filter, double distance) {
  const double x = std::abs(distance);
  if (x >= radius_of(filter)) return 0;
  if (filter == ResizeFilter::kBilinear) return 1 - x;
  if (filter == ResizeFilter::kLanczos) return sinc(x) * sinc(x / 3);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : -0.5 * (((x - 5) * x + 8) * x - 4);  // Catmull-Rom.
}

// The neighbouring old pixels that make one new pixel, with their weights in fixed point.
struct Taps {
  int first;
  std::vector<int> weights;
};

std::vector<Taps> taps_along(int old_length, int new_length, ResizeFilter filter) {
  const double step = static_cast<double>(old_length) / new_length;
  const double stretch = std::max(step, 1.0);
  const double reach = radius_of(filter) * stretch;
  std::vector<Taps> all(new_length);
  std::vector<double> weights;
  for (int index = 0; index < new_length; ++index) {
    const double center = (index + 0.5) * step;
    const int first = std::max(static_cast<int>(std::floor(center - reach + 0.5)), 0);
    const int end = std::min(static_cast<int>(std::floor(center + reach + 0.5)), old_length);
    weights.clear();
    for (int old = first; old < end; ++old)
      weights.push_back(weight_at(filter, (old - center + 0.5) / stretch));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    all[index].first = first;
    for (const double weight : weights)
      all[index].weights.push_back(static_cast<int>(std::lround(weight / total * (1 << kFractionBits))));
  }
  return all;
}

uint8_t to_byte(int sum) { return static_cast<uint8_t>(std::clamp(sum >> kFractionBits, 0, 255)); }

RgbImage resize_width(const RgbImage& image, int width, ResizeFilter filter) {
  const std::vector<Taps> columns = taps_along(image.size.width, width, filter);
  RgbImage resized({width, image.size.height});
  uint8_t* out = resized.bytes.data();
  for (int y = 0; y < image.size.height; ++y) {
    for (const auto& [first, weights] : columns) {
      std::array<int, RgbImage::kChannels> sums{kOneHalf, kOneHalf, kOneHalf};
      const uint8_t* in = image.at(first, y);
      for (const int weight : weights) {
        for (int& sum : sums) sum += weight * *in++;
      }
      for (const int sum : sums) *out++ = to_byte(sum);
    }
  }
  return resized;
}

RgbImage resize_height(const RgbImage& image, int height, ResizeFilter filter) {
  RgbImage resized({image.size.width, height});
  std::vector<int> sums(image.row_bytes());
  uint8_t* out = resized.bytes.data();
  for (const auto& [first, weights] : taps_along(image.size.height, height, filter)) {
    std::ranges::fill(sums, kOneHalf);
    const uint8_t* in = image.at(0, first);
    for (const int weight : weights) {
      for (int& sum : sums) sum += weight * *in++;
    }
    for (const int sum : sums) *out++ = to_byte(sum);
  }
  return resized;
}

}  // namespace

RgbImage resize(RgbImage image, ImageSize size, ResizeFilter filter) {
  const int lost_rows = image.size.height - size.height;
  if (lost_rows > std::max(0, 2 * (image.size.width - size.width)))
    image = resize_height(image, size.height, filter);
  if (image.size.width != size.width) image = resize_width(image, size.width, filter);
  if (image.size.height != size.height) image = resize_height(image, size.height, filter);
  return image;
}

}  // namespace stoker
