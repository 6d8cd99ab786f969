#pragma once

#include "blocks/block.h"

// The blocks of an encoder such as BERT. Its norms replace the residual, where a decoder's only read it.
namespace stoker {

// Adds learnt embeddings of each token's position and type to the residual.
struct PositionEmbedding {
  VectorWeight positions;  // [positions, width]
  VectorWeight types;      // [1 or more, width]

  void declare(Declarations& declarations) { declarations.add_all(positions, types); }
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

// residual = input = layer_norm(residual + output + output_bias) * weight + bias
struct LayerNorm {
  VectorWeight output_bias;  // Optional. That of the product before, which is added here to save a kernel.
  VectorWeight weight;
  VectorWeight bias;
  float epsilon = 0;
  bool is_final = false;     // Then it gives only the rows that the step returns, as FinalNorm does.
  bool is_pre_norm = false;  // Then the residual keeps the sum, as in a decoder.

  void declare(Declarations& declarations) { declarations.add_all(output_bias, weight, bias); }
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

// nonlinearity(matrix * x + bias). As a block it projects the final hidden states, and must come last.
struct Dense {
  MatrixWeight matrix;
  VectorWeight bias;  // Optional.
  Nonlinearity nonlinearity = Nonlinearity::kNone;

  Scratch result;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
  Activations apply(Device& device, Activations x) const;
};

// Every token attends to its whole sequence. The output's bias is left to the next LayerNorm.
struct BidirectionalAttention {
  HeadShape shape{};
  Dense qkv;
  MatrixWeight output;
  Rope patch_rope;  // If it has frequencies, the rows are patches, and turn as RotatePatchesArgs says.

  Scratch attended;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

// down(up(x)), without a gate. The bias of `down` is left to the next LayerNorm.
struct FeedForward {
  Dense up;
  MatrixWeight down;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

}  // namespace stoker
