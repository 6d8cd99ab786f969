#include "device/cuda/kernels/product_block.cuh"

namespace stoker::cuda {
namespace {

template <typename Panel, int Tokens>
__global__ __launch_bounds__(most_block_threads(Tokens),
                             1) void multiply_panels(const __grid_constant__ Operands operands,
                                                     const __grid_constant__ ProductArgs args,
                                                     int stage_count) {
  if constexpr (has_product_kernel(Tokens, warpgroup::kAvailable))
    multiply_slice<Panel, Tokens>(operands, args, stage_count);
}

dim3 dense_grid(const ProductArgs& args, int panel_rows) {
  const int tiles = divide_up(args.input.rows, args.shape.tokens);
  if (!args.shape.is_folded) return dim3(tiles, panel_rows, args.shape.parts);
  constexpr int kBandTokens = 2048;
  const int bands = divide_up(args.input.rows, kBandTokens);
  return dim3(divide_up(tiles, bands), panel_rows, bands);
}

template <typename Panel, size_t Width = 0>
void launch_product(const Queue& queue, const ProductArgs& args) {
  constexpr int kTokens = kProductWidths[Width];
  const ProductShape& shape = args.shape;
  if constexpr (Width + 1 < kProductWidths.size()) {
    if (shape.tokens > kTokens || !has_product_kernel(kTokens, queue.is_hopper))
      return launch_product<Panel, Width + 1>(queue, args);
  }
  Operands operands{input_table(queue, args)};
  if (args.weights.is_row_major) operands.dense_weights = weights_table(queue, args.weights);
  // The blocks of experts share multiprocessors, so they take no stage that they could never fill.
  const RingSize ring = ring_size<Panel>(
      queue, shape, args.grouping.tiles != nullptr ? divide_up(args.weights.inputs, kPanelDepth) : kWarpSize);
  const int panel_rows = divide_up(args.weights.rows, shape.panels * kPanelRows);
  const dim3 grid = args.grouping.tiles != nullptr ? dim3(panel_rows, args.grouping.tile_count)
                                                   : dense_grid(args, panel_rows);
  launch<multiply_panels<Panel, kTokens>>(
      queue, {grid, block_threads(shape.panels, queue.is_hopper), ring.bytes}, operands, args, ring.stages);
}

}  // namespace

void product(const Queue& queue, const ProductArgs& args) {
  if (args.weights.is_bf16_table()) return launch_product<DensePanel>(queue, args);
  if (args.weights.is_fp8_table()) return launch_product<Fp8Panel>(queue, args);
  visit_strip_type(args.weights.type, [&]<typename Strip>(std::type_identity<Strip>) {
    launch_product<PackedPanel<Strip>>(queue, args);
  });
}

}  // namespace stoker::cuda
