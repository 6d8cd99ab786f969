#include "device/cpu/packed_matrix.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"
#include "device/cpu/memory.h"

namespace stoker::cpu {
namespace {

// Every panel meets all tiles of a pass, so these should stay in the cache.
constexpr size_t kTileBytesPerPass = 2 * kMiB;

WeightFormat format_of(DType type, const Kernels& kernels) {
  return info(type).block_length == 1 ? kernels.float_format(type) : kernels.quantized_format(type);
}

int total_rows(MatrixParts parts) {
  int64_t rows = 0;
  for (const StoredTensor* part : parts) rows += part->rows();
  return static_cast<int>(rows);
}

const std::byte* stored_row(MatrixParts parts, int64_t row) {
  for (; row >= parts.front()->rows(); parts = parts.subspan(1)) row -= parts.front()->rows();
  const StoredTensor& part = *parts.front();
  return part.bytes.data() + row * stored_bytes(part.type, part.columns());
}

}  // namespace

int PackedMatrix::Band::panels() const { return divide_up(rows, format.panel_rows); }

std::vector<PackedMatrix::Band> PackedMatrix::lay_out(MatrixParts parts, const Kernels& kernels) {
  std::vector<Band> bands;
  int first_row = 0;
  for (const StoredTensor* part : parts) {
    STOKER_CHECK(part->columns() == parts.front()->columns());
    if (bands.empty() || bands.back().type != part->type) {
      const WeightFormat format = format_of(part->type, kernels);
      bands.push_back({.type = part->type,
                       .format = format,
                       .blocks = divide_up(static_cast<int>(part->columns()), format.block_length),
                       .first_row = first_row,
                       .rows = 0,
                       .offset = bands.empty() ? 0 : bands.back().end_offset()});
    }
    bands.back().rows += static_cast<int>(part->rows());
    first_row += static_cast<int>(part->rows());
  }
  return bands;
}

size_t PackedMatrix::bytes(MatrixParts parts, const Kernels& kernels) {
  return lay_out(parts, kernels).back().end_offset();
}

size_t PackedMatrix::tile_bytes(int tokens, int inputs, const Kernels& kernels) {
  size_t most = 0;
  for (const DType type : supported_dtypes()) {
    const WeightFormat format = format_of(type, kernels);
    most = std::max(most, format.tile_block_bytes * divide_up(tokens, format.tile_tokens) *
                              divide_up(inputs, format.block_length));
  }
  return most;
}

PackedMatrix::PackedMatrix(MatrixParts parts, const Kernels& kernels, ThreadPool& pool)
    : Matrix(total_rows(parts), static_cast<int>(parts.front()->columns())),
      bands_(lay_out(parts, kernels)),
      panels_(map_memory(bands_.back().end_offset())) {
  for (const Band& band : bands_) pack(band, parts, pool);
  for (const StoredTensor* part : parts) part->release_pages();
}

std::byte* PackedMatrix::panel(const Band& band, int index) const {
  return panels_.get() + band.offset + index * band.panel_bytes();
}

void PackedMatrix::pack(const Band& band, MatrixParts parts, ThreadPool& pool) {
  pool.for_ranges(band.panels(), 1, [&](int begin, int end, int /*thread*/) {
    for (int index = begin; index < end; ++index) {
      const int first = index * band.format.panel_rows;
      const int count = std::min(band.format.panel_rows, band.rows - first);
      const std::byte* rows[kMostPanelRows];
      for (int row = 0; row < count; ++row) rows[row] = stored_row(parts, band.first_row + first + row);
      band.format.pack_panel(rows, count, inputs(), panel(band, index));
    }
  });
}

void PackedMatrix::unpack_row(int row, float* out) const {
  STOKER_CHECK(row >= 0 && row < outputs());
  const Band& band = *std::ranges::find_if(bands_, [&](const Band& b) { return row < b.first_row + b.rows; });
  const int panel_rows = band.format.panel_rows;
  row -= band.first_row;
  band.format.unpack_row(panel(band, row / panel_rows), row % panel_rows, inputs(), out);
}

void PackedMatrix::multiply(View<const float> input, float* out, std::byte* tiles, ThreadPool& pool) const {
  for (const Band& band : bands_) multiply(band, input, out + band.first_row, tiles, pool);
}

void PackedMatrix::multiply(const Band& band, View<const float> input, float* out, std::byte* tiles,
                            ThreadPool& pool) const {
  const WeightFormat& format = band.format;
  const int tile_count = divide_up(input.rows, format.tile_tokens);
  const auto tokens_in = [&](int tile) {
    return std::min(format.tile_tokens, input.rows - tile * format.tile_tokens);
  };
  pool.for_each(tile_count, [&](int tile, int /*thread*/) {
    format.pack_tile({input.row(tile * format.tile_tokens), tokens_in(tile), input.columns},
                     tiles + tile * band.tile_bytes());
  });

  const int panels = band.panels();
  const int passes = static_cast<int>(
      std::min<size_t>(divide_up(tile_count * band.tile_bytes(), kTileBytesPerPass), tile_count));
  pool.for_ranges(passes * panels, 1, [&](int begin, int end, int /*thread*/) {
    for (int task = begin; task < end; ++task) {
      const int pass = task / panels;
      const int first_row = task % panels * format.panel_rows;
      for (int tile = tile_count * pass / passes; tile < tile_count * (pass + 1) / passes; ++tile) {
        format.multiply({.panel = panel(band, task % panels),
                         .tile = tiles + tile * band.tile_bytes(),
                         .blocks = band.blocks,
                         .tokens = tokens_in(tile),
                         .outputs = std::min(format.panel_rows, band.rows - first_row),
                         .out = out + ptrdiff_t{tile} * format.tile_tokens * outputs() + first_row,
                         .out_stride = outputs()});
      }
    }
  });
}

}  // namespace stoker::cpu
