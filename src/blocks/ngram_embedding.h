#pragma once

#include "blocks/block.h"
#include "blocks/ngram_table.h"

namespace stoker {

// Adds to each residual stream what a table has learnt of the last few tokens (Qwen's "per-layer embedding").
// GateNgramsArgs and ConvolveArgs give the mathematics.
struct NgramEmbedding {
  NgramRows rows;
  MatrixWeight keys_and_value;
  VectorWeight key_norm, query_norm, convolution_norm;
  VectorWeight convolution;  // kConvolutionTaps numbers for each channel.
  float epsilon = 0;

  ConvolutionState state;
  Scratch embeddings, values;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;

 private:
  void convolve(Device& device, View<float> inputs, const Batch::Tiling& tiling,
                ResidualStreams residual) const;
};

}  // namespace stoker
