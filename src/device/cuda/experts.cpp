#include "device/cuda/experts.h"

#include <algorithm>

#include "base/arena.h"
#include "base/error.h"
#include "device/cuda/kernels/expert_pairs.h"
#include "device/cuda/kernels/product.h"
#include "device/cuda/kernels/rowwise.h"

namespace stoker::cuda {
namespace {

// Up to this many tokens, few choose the same expert, and sorting them costs more than it saves.
constexpr int kMostUnsortedTokens = 2;
static_assert(kMostUnsortedTokens <= Multiplier::kMostTokensBeside);

int most_tiles(int pairs, int experts, int tile_rows) { return std::min(pairs, experts + pairs / tile_rows); }

struct ExpertScratch {
  ExpertScratch(Arena& arena, size_t tokens, const ExpertLimits& sizes)
      : pairs(tokens * sizes.used),
        tiles(arena.take<ExpertTile>(most_tiles(static_cast<int>(pairs), sizes.count, kLeastProductTokens))),
        destinations(arena.take<RowDestination>(pairs)),
        sorted_rows(arena.take<int32_t>(pairs)),
        inputs(arena.take<uint16_t>(pairs * std::max(sizes.width, sizes.hidden))),
        gate_and_up(arena.take<uint16_t>(pairs * 2 * sizes.hidden)),
        results(arena.take<uint16_t>((pairs + tokens) * sizes.width)) {}

  size_t pairs;
  ExpertTile* tiles;
  RowDestination* destinations;
  int32_t* sorted_rows;
  uint16_t* inputs;  // Of the first two products, and then of the third.
  uint16_t* gate_and_up;
  uint16_t* results;
};

}  // namespace

size_t ExpertMixer::workspace_bytes(const WorkLimits& limits) {
  return arena_bytes<ExpertScratch>(limits.tokens, limits.experts);
}

ExpertMixer::ExpertMixer(const Queue& queue, const WorkLimits& limits)
    : queue_(queue), workspace_(allocate_on_gpu(queue, workspace_bytes(limits))) {
  const ExpertLimits& experts = limits.experts;
  if (experts.count > kMaxExperts || experts.hidden % 8 != 0) {
    fail(
        "the model has {} experts, {} wide, and the CUDA kernels take up to {}, a multiple of 8 wide. Use "
        "--device cpu.",
        experts.count, experts.hidden, kMaxExperts);
  }
}

PartialSums ExpertMixer::apply_shared(const MixExpertsArgs& args, Multiplier& multiplier) const {
  if (!args.shared) return {};
  const SharedExpert& shared = *args.shared;
  const auto& gate_and_up = static_cast<const GpuMatrix&>(*shared.gate_and_up);
  const PartialSums product = args.input.rows <= kMostUnsortedTokens
                                  ? multiplier.multiply_beside(args.input, gate_and_up)
                                  : multiplier.multiply(args.input, gate_and_up);
  gate(queue_, shared.gate_args(args.input, product));
  return multiplier.multiply(shared.hidden, static_cast<const GpuMatrix&>(*shared.down));
}

PartialSums ExpertMixer::mix(const MixExpertsArgs& args, Multiplier& multiplier) {
  const int width = args.shape.width;
  const int hidden = args.shape.hidden;
  const int tokens = args.choices.rows;
  const int used = args.choices.columns;
  const int pairs = tokens * used;
  const auto scratch =
      lay_out<ExpertScratch>(workspace_.get(), tokens, ExpertLimits{args.expert_count, used, width, hidden});
  const ExpertLayout layout(args.shape);
  const PartialSums shared = apply_shared(args, multiplier);
  const PartialSums results{scratch.results, DType::kBF16, used + (args.shared ? 1 : 0), tokens, width};
  if (tokens <= kMostUnsortedTokens && layout.gate.type == layout.up.type) {
    expand_pairs(queue_, args, scratch.inputs);
    contract_pairs(queue_, args, shared, scratch.inputs, scratch.results);
    return results;
  }
  const int tile_rows = expert_tile_rows(queue_, tokens, pairs / args.expert_count);
  const Grouping grouping{tile_rows, most_tiles(pairs, args.expert_count, tile_rows), scratch.tiles,
                          scratch.destinations, scratch.sorted_rows};
  group(queue_, args, shared, grouping, scratch.inputs, scratch.results);

  const auto multiply = [&](const Weights& weights, ExpertMatrix matrix, const float* biases, uint16_t* sums,
                            int sum_columns) {
    product(queue_, {.weights = weights,
                     .input = {scratch.inputs, pairs, weights.inputs},
                     .sums = sums,
                     .sum_columns = sum_columns,
                     .shape = expert_product_shape(queue_, grouping, weights.rows),
                     .follows_sibling = matrix == ExpertMatrix::kUp,
                     .grouping = grouping,
                     .matrix = matrix,
                     .expert_biases = biases,
                     .in_order = queue_.is_batch_invariant});
  };
  multiply(layout.gate, ExpertMatrix::kGate, args.biases.gate, scratch.gate_and_up, 2 * hidden);
  multiply(layout.up, ExpertMatrix::kUp, args.biases.up, scratch.gate_and_up + hidden, 2 * hidden);
  gate(queue_, {.gate_and_up = {scratch.gate_and_up, DType::kBF16, 1, pairs, 2 * hidden},
                .out = {scratch.inputs, pairs, hidden},
                .activation = args.activation});
  multiply(layout.down, ExpertMatrix::kDown, args.biases.down, scratch.results, width);
  return results;
}

}  // namespace stoker::cuda
