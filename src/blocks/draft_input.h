#pragma once

#include <array>

#include "blocks/block.h"
#include "device/stream_operations.h"

namespace stoker {

// The first block of a draft head (multi-token prediction, MTP). It finds a token's hidden state in `output`,
// and the embedding of the token after that in the residual, and joins the two:
//   residual + output = W [rms_norm(embedding), rms_norm(hidden state)]
struct DraftInput {
  VectorWeight embedding_norm;
  VectorWeight hidden_norm;
  MatrixWeight from_embedding;  // The left half of W.
  MatrixWeight from_hidden;
  float epsilon = 0;

  Scratch hidden;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
  PartialSums project_embedding(Device& device, Streams& streams) const;
};

// The same for a model with several residual streams, which are its hidden state. `hidden_norm` has weights
// for each, and each starts the head as its own sum of the two products.
struct StreamsDraftInput {
  DraftInput join;

  std::array<Scratch, kMostStreams> hidden;

  void declare(Declarations& declarations);
  void keep_hidden(Device& device, const Streams& streams) const;  // Before the embedding takes their place.
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

}  // namespace stoker
