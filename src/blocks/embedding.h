#pragma once

#include "blocks/block.h"

namespace stoker {

// Starts every residual stream from the tokens' rows of the table, or from the embeddings given in their
// place.
struct Embedding {
  MatrixWeight table;       // [vocab, width]
  float scale = 1;          // Of the table's rows. Given embeddings enter as they are.
  TokenId first_token = 0;  // Above zero in some parts of a split table.

  void declare(Declarations& declarations) { declarations.add(table, Declarations::MatrixUse::kEmbedding); }
  void run(Device& device, const Batch& batch, Streams& streams) const;
  void split(Splitter& splitter);
};

}  // namespace stoker
