#include "device/cpu/packed_matrix.h"

#include <algorithm>
#include <functional>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"
#include "device/host_memory.h"
#include "formats/assembly.h"

namespace stoker::cpu {
namespace {

// Every panel meets all tiles of a pass, so these should stay in the cache.
constexpr size_t kTileBytesPerPass = 2 * kMiB;
// Far enough to cover the latency of RAM at the speed of one core.
constexpr size_t kLookaheadBytes = 4 * kKiB;

// Bands share one loop while their tiles fit, since keys or values alone are too few panels for many threads.
constexpr int kMostJoinedBands = 3;

WeightFormat format_of(DType type, const Kernels& kernels) {
  const bool is_float = is_plain_float(type) || type == DType::kF8G32 || type == DType::kF8G64;
  return is_float ? kernels.float_format(type) : kernels.quantized_format(type);
}

size_t tile_slice_bytes(const WeightFormat& format) {
  return kSliceLength / format.block_length * format.tile_block_bytes;
}

// Those of the rows from `row` on, at most `count`, that lie in one part.
WeightView rows_from(MatrixParts parts, int row, int count) {
  for (; row >= parts.front().rows.count; parts = parts.subspan(1)) row -= parts.front().rows.count;
  return parts.front().cut_rows({row, std::min(count, parts.front().rows.count - row)});
}

}  // namespace

int PackedMatrix::Band::panels() const { return divide_up(rows, format.panel_rows); }

std::vector<PackedMatrix::Band> PackedMatrix::lay_out(MatrixParts parts, const Kernels& kernels) {
  std::vector<Band> bands;
  int first_row = 0;
  for (const WeightView& part : parts) {
    STOKER_CHECK(part.columns.count == parts.front().columns.count);
    const DType type = assembled_type(part);
    if (bands.empty() || bands.back().type != type ||
        type == DType::kNVFP4) {  // Its parts have their own factors.
      const WeightFormat format = format_of(type, kernels);
      bands.push_back({.type = type,
                       .format = format,
                       .blocks = divide_up(part.columns.count, format.block_length),
                       .first_row = first_row,
                       .rows = 0,
                       .offset = bands.empty() ? 0 : bands.back().end_offset()});
    }
    bands.back().rows += part.rows.count;
    first_row += part.rows.count;
  }
  return bands;
}

size_t PackedMatrix::bytes(MatrixParts parts, const Kernels& kernels) {
  return lay_out(parts, kernels).back().end_offset();
}

size_t PackedMatrix::tile_bytes(int tokens, int inputs, const Kernels& kernels) {
  size_t most = 0;
  for (const DType type : supported_dtypes()) {
    const WeightFormat format = format_of(type == DType::kF8E4M3 ? DType::kF8G64 : type, kernels);
    most = std::max(most, tile_slice_bytes(format) * divide_up(tokens, format.tile_tokens) *
                              divide_up(inputs, kSliceLength));
  }
  return most;
}

PackedMatrix::PackedMatrix(MatrixParts parts, const Kernels& kernels, ThreadPool& pool)
    : CpuMatrix(total_rows(parts), parts.front().columns.count),
      bands_(lay_out(parts, kernels)),
      panels_(map_memory(bands_.back().end_offset())) {
  for (Band& band : bands_) pack(band, parts, pool);
  for (const WeightView& part : parts) part.stored_rows().release_pages();
}

std::byte* PackedMatrix::panel(const Band& band, int index) const {
  return panels_.get() + band.offset + index * band.panel_bytes();
}

void PackedMatrix::pack(Band& band, MatrixParts parts, ThreadPool& pool) {
  band.factor = rows_from(parts, band.first_row, 1).factor();
  const size_t row_bytes = stored_bytes(band.type, inputs());
  std::vector<std::vector<std::byte>> assembled(pool.threads());
  pool.for_each(band.panels(), 1, [&](int index, int thread) {
    const int first = index * band.format.panel_rows;
    const int count = std::min(band.format.panel_rows, band.rows - first);
    const std::byte* rows[kMostPanelRows];
    for (int row = 0; row < count;) {
      const WeightView run = rows_from(parts, band.first_row + first + row, count - row);
      const bool assembles = needs_assembly(run);
      if (assembles) {
        assembled[thread].resize(count * row_bytes);
        assemble(run, &assembled[thread][row * row_bytes]);
      }
      for (int i = 0; i < run.rows.count; ++i, ++row)
        rows[row] = assembles ? &assembled[thread][row * row_bytes] : run.row(i).data();
    }
    band.format.pack_panel(rows, count, inputs(), panel(band, index));
  });
}

void PackedMatrix::unpack_row(int row, float* out) const {
  STOKER_CHECK(row >= 0 && row < outputs());
  const Band& band = *std::ranges::find_if(bands_, [&](const Band& b) { return row < b.first_row + b.rows; });
  const int panel_rows = band.format.panel_rows;
  row -= band.first_row;
  band.format.unpack_row(panel(band, row / panel_rows), row % panel_rows, inputs(), out);
  for (float& number : std::span(out, inputs())) number *= band.factor;
}

// The tasks of one band's product: first packing the activations, then multiplying.
class PackedMatrix::BandProduct {
 public:
  BandProduct() = default;
  BandProduct(const PackedMatrix& matrix, const Band& band, View<const float> input, float* out,
              std::byte* tiles)
      : matrix_(&matrix),
        band_(&band),
        input_(input),
        out_(out + band.first_row),
        tiles_(tiles),
        tile_count_(divide_up(input.rows, band.format.tile_tokens)),
        tile_tokens_(input.rows / tile_count_),
        longer_tiles_(input.rows % tile_count_),
        tile_slice_bytes_(tile_slice_bytes(band.format)),
        slices_(divide_up(input.columns, kSliceLength)),
        panels_(band.panels()),
        passes_(std::min(static_cast<int>(divide_up(tile_bytes(), kTileBytesPerPass)), tile_count_)) {}

  size_t tile_bytes() const { return tile_slice_bytes_ * tile_count_ * slices_; }
  int packing_tasks() const { return tile_count_ * slices_; }
  int product_tasks() const { return passes_ * panels_; }

  void pack(int task) const {
    const int tile = task / slices_;
    const int slice = task % slices_;
    band_->format.pack_tile({input_.row(first_token(tile)), tokens_in(tile), input_.columns}, slice,
                            tile_slice(tile, slice));
  }

  // One slice of the panel stays in the nearest cache while it meets all tiles of the pass.
  void multiply(int task) const {
    const WeightFormat& format = band_->format;
    const int pass = task / panels_;
    const int panel = task % panels_;
    const int first_tile = tile_count_ * pass / passes_;
    const int tiles = tile_count_ * (pass + 1) / passes_ - first_tile;
    const int slice_blocks = kSliceLength / format.block_length;
    const std::byte* weights = matrix_->panel(*band_, panel);
    const bool expands = format.expand && (tiles > 1 || !format.multiply);
    alignas(kCacheLine) std::byte expanded[kMostExpandedBytes];
    TileProduct product = {.outputs = std::min(format.panel_rows, band_->rows - panel * format.panel_rows),
                           .out_stride = matrix_->outputs()};
    for (int slice = 0; slice < slices_; ++slice) {
      product.blocks = std::min(slice_blocks, band_->blocks - slice * slice_blocks);
      product.adds = slice > 0;
      const size_t bytes = product.blocks * format.panel_block_bytes;
      // Each tile fetches its part of the next slice, so that RAM is busy all the time.
      const size_t part = bytes / tiles;
      product.lookahead = {weights + kLookaheadBytes + (bytes - part), divide_up(kCacheLine, tiles)};
      if (!format.multiply) product.lookahead.step = 0;
      if (expands) format.expand(weights, product.blocks, expanded);
      product.panel = expands ? expanded : weights;
      for (int tile = first_tile; tile < first_tile + tiles; ++tile) {
        product.tile = tile_slice(tile, slice);
        product.tokens = tokens_in(tile);
        product.out = out_ + first_token(tile) * product.out_stride + panel * format.panel_rows;
        (expands ? format.multiply_expanded : format.multiply)(product);
        if (slice + 1 == slices_ && band_->factor != 1) apply_factor(product);
        product.lookahead.start += part;
      }
      weights += bytes;
    }
  }

 private:
  void apply_factor(const TileProduct& product) const {
    for (int token = 0; token < product.tokens; ++token) {
      for (float& sum : std::span(product.out + token * product.out_stride, product.outputs))
        sum *= band_->factor;
    }
  }

  // Tiles are as equal as they can be.
  int first_token(int tile) const { return tile * tile_tokens_ + std::min(tile, longer_tiles_); }
  int tokens_in(int tile) const { return tile_tokens_ + (tile < longer_tiles_); }

  std::byte* tile_slice(int tile, int slice) const {
    return tiles_ + (slice * tile_count_ + tile) * tile_slice_bytes_;
  }

  const PackedMatrix* matrix_;
  const Band* band_;
  View<const float> input_;
  float* out_;
  std::byte* tiles_;
  int tile_count_;
  int tile_tokens_;
  int longer_tiles_;  // The first ones have one more token.
  size_t tile_slice_bytes_;
  int slices_;
  int panels_;
  int passes_;
};

void PackedMatrix::multiply(View<const float> input, float* out, std::span<std::byte> tiles,
                            ThreadPool& pool) const {
  if (input.rows == 0) return;
  for (size_t next = 0; next < bands_.size();) {
    BandProduct products[kMostJoinedBands];
    int joined = 0;
    for (size_t used = 0; joined < kMostJoinedBands && next < bands_.size(); ++joined, ++next) {
      products[joined] = {*this, bands_[next], input, out, tiles.data() + used};
      used += products[joined].tile_bytes();
      if (joined > 0 && used > tiles.size()) break;
    }
    const auto run = [&](auto tasks_of, int grain, auto run_task) {
      int tasks = 0;
      for (int i = 0; i < joined; ++i) tasks += std::invoke(tasks_of, products[i]);
      pool.for_each(tasks, grain, [&](int task, int /*thread*/) {
        const BandProduct* product = products;
        for (; task >= std::invoke(tasks_of, product); ++product) task -= std::invoke(tasks_of, product);
        std::invoke(run_task, product, task);
      });
    };
    run(&BandProduct::packing_tasks, divide_up(kNumbersPerClaim / kSliceLength, input.rows),
        &BandProduct::pack);
    run(&BandProduct::product_tasks, 1, &BandProduct::multiply);
  }
}

}  // namespace stoker::cpu
