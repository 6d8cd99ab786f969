#include "blocks/embedding.h"

#include "blocks/splitter.h"

namespace stoker {

void Embedding::run(Device& device, const Batch& batch, Streams& streams) const {
  const View<float> rows = streams.residual();
  device.embed({.table = table.loaded,
                .tokens = batch.tokens,
                .token_table = batch.token_table,
                .residual = rows,
                .scale = scale,
                .first_token = first_token});
  // All ranks but the one that has a token's row add zeros.
  if (Collective* ranks = table.split.collective)
    device.copy_rows({.from = ranks->all_reduce(sums_of(rows)), .to = rows});
  for (const auto& [first_row, numbers] : batch.embeddings) {
    device.upload(rows.row(first_row), numbers.data(), numbers.size_bytes());
  }
  for (int stream = 1; stream < streams.count(); ++stream) {
    device.copy_rows({.from = sums_of(rows), .to = streams.residual(stream)});
  }
}

void Embedding::split(Splitter& splitter) { first_token = splitter.cut_vocabulary(table).first; }

}  // namespace stoker
