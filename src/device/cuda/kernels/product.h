#pragma once

#include "device/cuda/kernels/weights.h"

// The product for few tokens, where reading the weights is the cost: it unpacks them on their way from shared
// memory to the tensor cores.
namespace stoker::cuda {

constexpr int kMaxProductParts = 8;

// How a product is shared out between blocks.
struct ProductShape {
  int tokens;  // Per block.
  int panels;  // Rows of panels per block.
  int parts;   // Ranges of the inputs, each summed by blocks of its own.
};

ProductShape product_shape(const Queue& queue, int tokens, int outputs, int inputs, int most_parts);

struct ProductArgs {
  Weights weights;
  Activations input;
  float* sums;      // [parts, tokens, sum_columns], at the column of the weights' first row
  int sum_columns;
  ProductShape shape;
  // The kernel before this one is a product of the same input into other columns, so both run side by side.
  bool follows_sibling;
};

void product(const Queue& queue, const ProductArgs& args);

}  // namespace stoker::cuda
