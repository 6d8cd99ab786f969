#include <cmath>

#include "device/device_test.h"

// The operations that only a vision encoder uses.
namespace stoker {
namespace {

const WorkLimits kPatchLimits = {.tokens = 64, .inputs = 64, .outputs = 64, .vocab_size = 8};
constexpr PatchGrid kPatchGrid{.rows = 4, .columns = 6, .merge = 2};

std::vector<PatchGrid::Place> places_by_square(const PatchGrid& grid) {
  std::vector<PatchGrid::Place> places;
  for (int top = 0; top < grid.rows; top += grid.merge) {
    for (int left = 0; left < grid.columns; left += grid.merge) {
      for (int i = 0; i < grid.merge * grid.merge; ++i)
        places.push_back({top + i / grid.merge, left + i % grid.merge});
    }
  }
  return places;
}

TEST_P(DeviceTest, ExtractsPatchesSquareBySquare) {
  start(kPatchLimits);
  constexpr int kSize = 16;
  std::vector<uint8_t> pixels(size_t{3} * kPatchGrid.count() * kSize * kSize);
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<uint8_t>(i * i % 251);
  const ExtractPatchesArgs args{put(pixels),  kPatchGrid,
                                kSize,
                                /*frames=*/2, {0.01F, 0.02F, 0.03F},
                                {-1, -2, -3}, poisoned(kPatchGrid.count(), 6 * kSize * kSize)};
  device().extract_patches(args);
  Table expected(args.out.rows, args.out.columns);
  float* next = expected.numbers.data();
  for (const auto [row, column] : places_by_square(kPatchGrid)) {
    for (const int channel : {0, 0, 1, 1, 2, 2}) {
      for (int y = row * kSize; y < (row + 1) * kSize; ++y) {
        for (int x = column * kSize; x < (column + 1) * kSize; ++x) {
          const float pixel = pixels[(y * kPatchGrid.columns * kSize + x) * 3 + channel];
          *next++ = pixel * args.scale[channel] + args.offset[channel];
        }
      }
    }
  }
  EXPECT_TRUE(is_close(get(args.out), expected, tolerance(1e-6, 5e-3)));
}

TEST_P(DeviceTest, StretchesPositionsFromCornerToCorner) {
  start(kPatchLimits);
  constexpr int kSide = 5;
  constexpr int kWidth = 1152;
  const Table table = random_.normal(kSide * kSide, kWidth);
  for (const PatchGrid grid : {kPatchGrid, PatchGrid{kSide, kSide, 1}, PatchGrid{1, 12, 1}}) {
    Table expected(grid.count(), kWidth);
    const View<float> out = put_floats(random_.normal(grid.count(), kWidth));
    device().resample_positions({put(table.numbers), kSide, grid, out});
    const auto weight = [&](int index, int count, int entry) {
      return std::max(0.0, 1 - std::abs(index * (kSide - 1.0) / std::max(count - 1, 1) - entry));
    };
    int patch = 0;
    for (const auto [row, column] : places_by_square(grid)) {
      const std::span<float> sums = expected.row(patch++);
      for (int entry = 0; entry < table.rows; ++entry) {
        const double share =
            weight(row, grid.rows, entry / kSide) * weight(column, grid.columns, entry % kSide);
        for (int i = 0; share > 0 && i < kWidth; ++i) sums[i] += share * table.row(entry)[i];
      }
    }
    EXPECT_TRUE(is_close(get(out), expected, 1e-5)) << grid.rows << " by " << grid.columns;
  }
}

TEST_P(DeviceTest, RotatesPatchesByRowAndColumn) {
  start(kPatchLimits);
  constexpr int kDim = 72;
  constexpr int kHeads = 5;
  const Table qkv = random_.normal(kPatchGrid.count(), 3 * kHeads * kDim);
  const Table bias = random_.normal(1, qkv.columns);
  const Table frequencies = random_.normal(1, kDim / 4);
  Table expected = qkv;
  int patch = 0;
  for (const auto [row, column] : places_by_square(kPatchGrid)) {
    const std::span<float> numbers = expected.row(patch++);
    for (int i = 0; i < qkv.columns; ++i) numbers[i] += bias.numbers[i];
    for (int i = 0; i < kHeads * kDim; ++i) {
      const int pair = i % (kDim / 2);
      const double angle =
          pair < 18 ? row * frequencies.numbers[pair] : column * frequencies.numbers[pair - 18];
      float& x = numbers[i / (kDim / 2) * kDim + pair];
      float& y = (&x)[kDim / 2];
      std::tie(x, y) =
          std::pair(x * std::cos(angle) - y * std::sin(angle), x * std::sin(angle) + y * std::cos(angle));
    }
  }
  for (const SumsForm form : kSumsForms) {
    const Activations out = poisoned(qkv.rows, qkv.columns);
    device().rotate_patches(
        {put_sums(qkv, form), put(bias.numbers), kDim, put(frequencies.numbers), kPatchGrid, out});
    EXPECT_TRUE(is_close(get(out), expected, tolerance(1e-5, 5e-3))) << form;
  }
}

}  // namespace
}  // namespace stoker
