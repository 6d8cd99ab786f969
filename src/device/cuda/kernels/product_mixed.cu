#include "device/cuda/kernels/product_block.cuh"

namespace stoker::cuda {
namespace {

constexpr int kMostSegments = 4;

// Calls visit(std::type_identity<Panel>{}) if the type is one that popular files mix within a matrix.
template <typename Visitor>
constexpr bool visit_mixed_panel(const Weights& weights, Visitor visit) {
  const auto as = [&]<typename Block>(std::type_identity<Block>) {
    visit(std::type_identity<PackedPanel<StripFor<Block>>>{});
    return true;
  };
  if (weights.is_bf16_table()) {
    visit(std::type_identity<DensePanel>{});
    return true;
  }
  // clang-format off
  switch (weights.type) {
    case DType::kQ2_K: return as(std::type_identity<BlockQ2_K>{});
    case DType::kQ3_K: return as(std::type_identity<BlockQ3_K>{});
    case DType::kQ4_K: return as(std::type_identity<BlockQ4_K>{});
    case DType::kQ5_K: return as(std::type_identity<BlockQ5_K>{});
    case DType::kQ6_K: return as(std::type_identity<BlockQ6_K>{});
    case DType::kQ8_0: return as(std::type_identity<BlockQ8_0>{});
    case DType::kIQ3_S: return as(std::type_identity<BlockIQ3_S>{});
    case DType::kIQ4_XS: return as(std::type_identity<BlockIQ4_XS>{});
    default: return false;
  }
  // clang-format on
}

struct Segments {
  ProductArgs args[kMostSegments];
  int stages[kMostSegments];
  int count;
};

// The grid is [1, blocks of one segment after the other, parts].
template <int Tokens>
__global__ __launch_bounds__(most_block_threads(Tokens),
                             1) void multiply_segments(const __grid_constant__ Operands operands,
                                                       const __grid_constant__ Segments segments) {
#if __CUDA_ARCH__ >= 900
  int own = segments.count - 1;
  while (blockIdx.y < segments.args[own].first_block) --own;
  const ProductArgs& args = segments.args[own];
  __builtin_assume(args.grouping.tiles == nullptr);
  visit_mixed_panel(args.weights, [&]<typename Panel>(std::type_identity<Panel>) {
    multiply_slice<Panel, Tokens>(operands, args, segments.stages[own]);
  });
#endif
}

}  // namespace

bool mixed_product(const Queue& queue, const ProductArgs& args, std::span<const Weights> weights) {
  const ProductShape& shape = args.shape;
  if (!queue.overlaps_launches || args.input.rows > 2 * kLeastProductTokens || weights.size() < 2 ||
      weights.size() > kMostSegments || std::ranges::count_if(weights, &Weights::is_row_major) > 1)
    return false;
  Operands operands{input_table(queue, args)};
  Segments segments{};
  int shared_bytes = 0;
  ProductArgs next = args;
  for (const Weights& segment : weights) {
    const bool is_known = visit_mixed_panel(segment, [&]<typename Panel>(std::type_identity<Panel>) {
      const RingSize ring = ring_size<Panel>(queue, shape);
      segments.stages[segments.count] = ring.stages;
      shared_bytes = std::max(shared_bytes, ring.bytes);
    });
    if (!is_known) return false;
    if (segment.is_row_major) operands.dense_weights = weights_table(queue, segment);
    next.weights = segment;
    segments.args[segments.count++] = next;
    next.sums = static_cast<float*>(next.sums) + segment.rows;
    next.first_block += divide_up(segment.rows, shape.panels * kPanelRows);
  }
  const LaunchShape grid{dim3(1, next.first_block, shape.parts), block_threads(shape.panels, queue.is_hopper),
                         shared_bytes};
  shape.tokens == kLeastProductTokens
      ? launch<multiply_segments<kLeastProductTokens>>(queue, grid, operands, segments)
      : launch<multiply_segments<2 * kLeastProductTokens>>(queue, grid, operands, segments);
  return true;
}

}  // namespace stoker::cuda
