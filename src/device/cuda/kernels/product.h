#pragma once

#include <array>
#include <span>

#include "device/cuda/kernels/routing.h"
#include "device/cuda/kernels/weights.h"

// The product for few tokens, where reading the weights is the cost: it unpacks them on their way from shared
// memory to the tensor cores.
namespace stoker::cuda {

constexpr int kMaxProductParts = 8;
constexpr int kLeastProductTokens = 8;

// The tokens of a block on Hopper. Past the narrow ones, the widths are close enough that one more token
// never costs much more time.
constexpr std::array kProductWidths{8, 16, 32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208};
constexpr int kMostNarrowTokens = 64;
constexpr int kMostExpertTokens = 128;

// Other cards have the first three, and one flexible kernel for any multiple of eight in this range.
constexpr int kLeastFlexibleTokens = 40;
constexpr int kMostFlexibleTokens = 80;

constexpr bool has_product_kernel(int width, bool is_hopper) {
  return is_hopper || width < kLeastFlexibleTokens || width == kMostFlexibleTokens;
}

// As many as the registers allow.
constexpr int most_product_panels(int tokens, bool is_hopper) {
  return tokens == kLeastProductTokens ? 5 : tokens <= kMostNarrowTokens || !is_hopper ? 4 : 2;
}

// How a product is shared out between blocks.
struct ProductShape {
  int tokens;        // Per block.
  int panels;        // Rows of panels per block.
  int parts;         // Ranges of the inputs, each summed by blocks of its own.
  int shared_bytes;  // That a block should take.
  // Each block takes all parts in turn, and adds their sums up as the next operation would have: the result
  // has one part, and the same bits. Only for more than kMostUnfoldedTokens.
  bool is_folded = false;
  bool is_throttled = false;  // Whether blocks fill their rings gradually. For up to kMostThrottledTokens.
};

constexpr int kStageBarrierBytes = 24;  // In shared memory, beside a stage's tokens and panels.
constexpr int kMostUnfoldedTokens = 32;
constexpr int kRegisterFoldTokens = 96;  // The widest blocks with registers for a second set of sums.
constexpr int kMostThrottledTokens = 16;

struct PartsRange {
  int least;
  int most;
};

// For weights with the same inputs. Where launches do not overlap, take only `parts` from the result, and ask
// again for each segment.
ProductShape product_shape(const Queue& queue, int tokens, std::span<const Weights> segments,
                           PartsRange range);

int expert_tile_rows(const Queue& queue, int tokens, int mean_rows_per_expert);
ProductShape expert_product_shape(const Queue& queue, const Grouping& grouping, int outputs);

enum class ExpertMatrix { kGate, kUp, kDown };

// Weights of the next product that this one brings into L2 while it runs: up to `count` pieces, `stride`
// bytes apart.
struct Prefetch {
  static constexpr int kPieceBytes = 2048;

  const std::byte* data = nullptr;
  int count = 0;
  int stride = 0;
};

struct ProductArgs {
  Weights weights;
  Activations input;
  void* sums;  // Floats, [parts, tokens, sum_columns], at the column of the weights' first row.
  int sum_columns;
  ProductShape shape;
  // The kernel before this one writes neither the input nor these sums, and starts only once the input is
  // ready. So both run side by side.
  bool follows_sibling;
  // If it has tiles, each meets its own expert's `matrix`, and the sums are BF16. Those of kDown are weighed,
  // and go to their destinations.
  Grouping grouping;
  ExpertMatrix matrix;
  const float* expert_biases;  // [experts, rows of the weights], or null
  Prefetch prefetch;
  int first_block = 0;  // Along the rows, where the grid has other segments before these weights.
  // Whether the narrowest blocks add up their steps in one chain, as all others do. Two chains are quicker.
  bool in_order = false;
};

void product(const Queue& queue, const ProductArgs& args);

// All segments of a matrix in one launch, in place of `args.weights`. A kernel that follows its sibling has
// no time to fill its ring, which for a few tokens takes longer than the product. Returns false, and does
// nothing, unless the tokens are few and the types are common ones.
bool mixed_product(const Queue& queue, const ProductArgs& args, std::span<const Weights> segments);

}  // namespace stoker::cuda
