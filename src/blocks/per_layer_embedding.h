#pragma once

#include "blocks/block.h"

// Gemma's per-layer embeddings: each token has a short vector for each of the model's layers, which gates a
// small MLP at the end of that layer. All of these blocks must be in one Layer.
namespace stoker {

// Comes right after the embedding, and leaves in `streams.per_layer_inputs`, for each of the model's layers,
//   table[token] * table_scale + rms_norm(projection(embedding)) * norm
struct PerLayerInputs {
  MatrixWeight table;       // [vocab, layers * each]
  MatrixWeight projection;  // [layers * each, width]
  VectorWeight norm;        // [each]
  float table_scale = 1;
  float epsilon = 0;

  Scratch inputs;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

// residual += output; output = down(gelu(gate(residual)) * the layer's input)
struct PerLayerGate {
  int layer = 0;
  MatrixWeight gate;
  MatrixWeight down;

  Scratch hidden;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

}  // namespace stoker
