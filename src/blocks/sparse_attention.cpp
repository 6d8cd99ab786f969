#include "blocks/sparse_attention.h"

#include "blocks/splitter.h"
#include "device/sparse_operations.h"

namespace stoker {

void SparseAttention::declare(Declarations& declarations) {
  const IndexShape& shape = *dense.kv.index;
  dense.declare(declarations);
  declarations.add_all(index_query_norm, index_key_norm);
  declarations.add(index_queries, shape.heads * shape.head_dim);
  declarations.add(selected, shape.budget_groups, sizeof(int32_t));
}

void SparseAttention::split(Splitter& splitter) {
  dense.split(splitter);
  splitter.keep(index_query_norm, index_key_norm);
}

void SparseAttention::run(Device& device, const Batch& batch, Streams& streams) const {
  const KvState& kv = dense.kv;
  const IndexShape& shape = *kv.index;
  const IndexPages pages{kv.pages.data + kv.pages.page_stride - IndexPages::page_bytes(shape),
                         kv.pages.page_stride};
  const StepSequences sequences{batch.full.sequences, batch.sequences};
  const Activations queries = index_queries.rows({0, batch.rows});

  const RotateAndStoreArgs rotation = dense.project(device, batch, streams);
  device.rotate_and_store(rotation);
  device.index_tokens({.projected = rotation.qkv,
                       .first_column = rotation.qkv.columns - queries.columns - shape.head_dim,
                       .shape = shape,
                       .query_norm = index_query_norm.loaded,
                       .key_norm = index_key_norm.loaded,
                       .epsilon = rotation.epsilon,
                       .frequencies = rotation.frequencies,
                       .rotated_pairs = rotation.rotated_pairs,
                       .magnitude = rotation.magnitude,
                       .places = rotation.places,
                       .sequences = sequences,
                       .pages = pages,
                       .query = queries,
                       .sections = rotation.sections});
  streams.rows = streams.wanted;
  if (streams.rows.count == 0) return;

  const int longest = batch.is_captured ? 0 : batch.longest;
  device.select_groups({.query = queries,
                        .shape = shape,
                        .pages = pages,
                        .page_table = batch.page_table,
                        .sequences = sequences,
                        .most_rows = batch.most_rows,
                        .longest = longest,
                        .selected = selected.view<int32_t>(batch.rows)});
  device.attend_sparse(
      {dense.attention_of(batch, kv.pages), shape, selected.view<const int32_t>(batch.rows), longest});
  streams.output = dense.output.multiply(device, dense.attended.rows(streams.rows));
}

}  // namespace stoker
