#pragma once

#include "blocks/block.h"

namespace stoker {

// Causal grouped-query attention with RoPE, over all earlier tokens or a sliding window of them.
struct Attention {
  KvState kv;
  Rope rope;
  MatrixWeight qkv;  // Queries, keys and values.
  MatrixWeight output;
  VectorWeight bias;        // Optional; one number for each row of `qkv`.
  VectorWeight query_norm;  // Both or neither: an RMS norm of each head, before RoPE.
  VectorWeight key_norm;
  float epsilon = 0;
  // Each head's query is followed by a gate of the same size, whose sigmoid scales the head's output.
  bool is_gated = false;
  // As in RotateAndStoreArgs.
  bool gates_come_last = false;
  bool values_are_keys = false;
  bool normalizes_values = false;
  // `qkv` has only queries. They meet the keys and values of the last earlier attention of the same kind,
  // with a window or without, which must be in the same layer.
  bool shares_kv = false;
  VectorWeight sinks;        // Optional; one for each head.
  VectorWeight output_bias;  // Optional.

  Scratch queries, gates, attended;

  void declare(Declarations& declarations);
  void run(Device& device, const Batch& batch, Streams& streams) const;
  void split(Splitter& splitter);

  // The arguments of the two operations in `run`. The first queues the product that they start from.
  RotateAndStoreArgs project(Device& device, const Batch& batch, Streams& streams) const;
  AttendArgs attention_of(const Batch& batch, const KvPages& pages) const;
};

}  // namespace stoker
