#include "blocks/attention.h"

#include "blocks/splitter.h"

namespace stoker {

void Attention::declare(Declarations& declarations) {
  if (!shares_kv) declarations.add(kv);
  declarations.add_all(rope, qkv, output, bias, query_norm, key_norm, sinks, output_bias);
  declarations.add(attended, output.inputs());
  declarations.add(queries, output.inputs());
  if (is_gated) declarations.add(gates, output.inputs());
}

void Attention::run(Device& device, const Batch& batch, Streams& streams) const {
  const RotateAndStoreArgs rotation = project(device, batch, streams);
  device.rotate_and_store(rotation);
  streams.rows = streams.wanted;
  if (streams.rows.count == 0) return;
  device.attend(attention_of(batch, rotation.pages));
  streams.output = output.multiply(device, attended.rows(streams.rows));
  streams.epilogue.bias = output_bias.loaded;
}

RotateAndStoreArgs Attention::project(Device& device, const Batch& batch, Streams& streams) const {
  const Batch::Paging& paging = kv.window > 0 ? batch.window : batch.full;
  KvPages& pages = kv.window > 0 ? streams.latest_window_kv : streams.latest_kv;
  if (!shares_kv) pages = kv.pages;
  // These are all rows, unless nothing is stored. Then the others attend with stale queries, and are dropped.
  const IndexRange live = streams.rows;
  return {.qkv = device.multiply(streams.input, *qkv),
          .shape = {kv.shape.heads, shares_kv ? 0 : kv.shape.kv_heads, kv.shape.head_dim},
          .bias = bias.loaded,
          .query_norm = query_norm.loaded,
          .key_norm = key_norm.loaded,
          .epsilon = epsilon,
          .frequencies = rope.frequencies,
          .rotated_pairs = static_cast<int>(rope.spec.frequencies.size()),
          .magnitude = rope.spec.magnitude,
          .pairing = rope.spec.pairing,
          .places = paging.places + live.first,
          .pages = pages,
          .query = queries.rows(live),
          .gate = gates.rows(live),
          .gates_come_last = gates_come_last,
          .values_are_keys = values_are_keys,
          .normalizes_values = normalizes_values,
          .sections = rope.spec.sections};
}

AttendArgs Attention::attention_of(const Batch& batch, const KvPages& pages) const {
  const Batch::Paging& paging = kv.window > 0 ? batch.window : batch.full;
  const IndexRange all{0, batch.rows};
  return {.query = queries.rows(all),
          .shape = kv.shape,
          .window = kv.window,
          .pages = pages,
          .page_table = batch.page_table,
          .sequences = paging.sequences,
          .sequence_count = batch.sequences,
          .decode_rows = batch.decode_rows,
          .most_rows = batch.most_rows,
          .out = attended.rows(all),
          .gate = gates.rows(all),
          .sinks = sinks.loaded,
          .decodes_long_contexts = batch.decodes_long_contexts && kv.window == 0};
}

// Each rank takes some KV heads with their queries. Where those are too few, several ranks keep the same one.
void Attention::split(Splitter& splitter) {
  if (shares_kv) throw UnsplittableModel("its layers share keys and values");
  const auto [heads, kv_heads, head_dim] = kv.shape;
  const int group = heads / kv_heads;
  IndexRange own_kv;
  IndexRange own;
  if (const int sharers = splitter.ranks() / kv_heads;
      sharers > 1 && splitter.ranks() % kv_heads == 0 && group % sharers == 0) {
    own_kv = {splitter.rank() / sharers, 1};
    own = {splitter.rank() * (group / sharers), group / sharers};
  } else {
    own_kv = splitter.share(kv_heads, Splitter::column_unit(output, group * head_dim), "KV heads");
    own = {own_kv.first * group, own_kv.count * group};
  }
  Selection rows;
  rows.then(heads, is_gated && !gates_come_last ? 2 * head_dim : head_dim, own)
      .then(kv_heads, head_dim, own_kv);
  if (!values_are_keys) rows.then(kv_heads, head_dim, own_kv);
  if (gates_come_last) rows.then(heads, head_dim, own);
  if (kv.index)
    rows.then(1, (kv.index->heads + 1) * kv.index->head_dim, {0, 1});  // Every rank needs the indexer.
  splitter.cut_outputs(qkv, rows);
  splitter.cut(bias, rows);
  splitter.cut_inputs(output, Selection().then(heads, head_dim, own));
  splitter.cut(sinks, Selection().then(heads, 1, own));
  splitter.keep(query_norm, key_norm, output_bias);
  kv.shape = {own.count, own_kv.count, head_dim};
}

}  // namespace stoker
