#pragma once

#include "blocks/attention.h"

namespace stoker {

// Attention over the groups of tokens that an indexer chooses, as device/sparse_operations.h describes it.
struct SparseAttention {
  // With no window. Its `kv` has the indexer's shape, and its `qkv` ends with the indexer's queries and key.
  Attention dense;
  VectorWeight index_query_norm;
  VectorWeight index_key_norm;

  Scratch index_queries, selected;

  void declare(Declarations& declarations);
  void split(Splitter& splitter);
  void run(Device& device, const Batch& batch, Streams& streams) const;
};

}  // namespace stoker
