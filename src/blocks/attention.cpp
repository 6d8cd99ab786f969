#include "blocks/attention.h"

#include "blocks/splitter.h"

namespace stoker {

void Attention::declare(Declarations& declarations) {
  declarations.add_all(kv, rope, qkv, output, bias, query_norm, key_norm);
  declarations.add(attended, output.inputs());
  declarations.add(queries, output.inputs());
  if (is_gated) declarations.add(gates, output.inputs());
}

void Attention::run(Device& device, const Batch& batch, Streams& streams) const {
  const Batch::Paging& paging = kv.window > 0 ? batch.window : batch.full;
  const IndexRange all{0, batch.rows};
  device.rotate_and_store({.qkv = device.multiply(streams.input, *qkv),
                           .shape = kv.shape,
                           .bias = bias.loaded,
                           .query_norm = query_norm.loaded,
                           .key_norm = key_norm.loaded,
                           .epsilon = epsilon,
                           .frequencies = rope.frequencies,
                           .rotated_pairs = static_cast<int>(rope.spec.frequencies.size()),
                           .magnitude = rope.spec.magnitude,
                           .pairing = rope.spec.pairing,
                           .places = paging.places,
                           .pages = kv.pages,
                           .query = queries.rows(all),
                           .gate = gates.rows(all)});
  streams.rows = streams.wanted;
  if (streams.rows.count == 0) return;
  device.attend({.query = queries.rows(all),
                 .shape = kv.shape,
                 .window = kv.window,
                 .pages = kv.pages,
                 .page_table = batch.page_table,
                 .sequences = paging.sequences,
                 .sequence_count = batch.sequences,
                 .decode_rows = batch.decode_rows,
                 .most_rows = batch.most_rows,
                 .out = attended.rows(all),
                 .gate = gates.rows(all)});
  streams.output = output.multiply(device, attended.rows(streams.rows));
}

// Each rank takes some KV heads with their queries. Where those are too few, several ranks keep the same one.
void Attention::split(Splitter& splitter) {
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
  rows.then(heads, is_gated ? 2 * head_dim : head_dim, own);
  rows.then(kv_heads, head_dim, own_kv).then(kv_heads, head_dim, own_kv);
  splitter.cut_outputs(qkv, rows);
  splitter.cut(bias, rows);
  splitter.cut_inputs(output, Selection().then(heads, head_dim, own));
  splitter.keep(query_norm, key_norm);
  kv.shape = {own.count, own_kv.count, head_dim};
}

}  // namespace stoker
