#include "runner/batch_uploader.h"

#include <algorithm>
#include <utility>

#include "base/arena.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "runner/chunk_order.h"
#include "runner/tiling.h"

namespace stoker {
namespace {

// The rows of a log can hold this many page boundaries, and a snapshot at one ends a tile.
constexpr int kMostFoldedTiles = kMostVerifiedRows / kPageTokens + 1;

// After a row that is accepted comes its sample, whatever was guessed.
TokenId token_after(const Chunk& chunk, int row, const TokenPlaces& places) {
  if (chunk.tentative > 0) return token_reference(places.of_sample(chunk.slot, row));
  if (row + 1 < chunk.rows()) return token_at(chunk, row + 1, places);
  return chunk.next_token.value_or(token_reference(places.of_sample(chunk.slot, 0)));
}

// Kernels read keys in tiles that may begin before the window. They give those no weight, but a NaN from
// another sequence's page would survive that. So pages that were freed are replaced by the sequence's first
// real one.
void write_page_table(std::span<const PageId> pages, PageId* table) {
  const auto first_real = std::ranges::find_if(pages, [](PageId page) { return page >= 0; });
  table = std::fill_n(table, first_real - pages.begin(), *first_real);
  std::copy(first_real, pages.end(), table);
}

}  // namespace

// The same layout serves staging memory and the device.
struct BatchUploader::Arrays {
  struct Paging {
    Paging(Arena& arena, const BatchShape& shape)
        : places(arena.take<TokenPlace>(shape.rows)), sequences(arena.take<SequenceRows>(shape.sequences)) {}

    TokenPlace* places;
    SequenceRows* sequences;
  };

  Arrays(Arena& arena, const BatchShape& shape, const StepLimits& limits, size_t listed_pages)
      : tokens(arena.take<TokenId>(shape.rows)),
        next_tokens(arena.take<TokenId>(limits.has_draft_head ? shape.rows : 0)),
        full(arena, shape),
        window(limits.window > 0 ? Paging(arena, shape) : full),
        sequence_tiles(arena.take<SequenceTiles>(shape.sequences)),
        tiles(arena.take<StateTile>(shape.tiles)),
        picked_rows(arena.take<int32_t>(shape.outputs)),
        to_log(arena.take<RowMove>(shape.logged_rows)),
        folded_sequences(arena.take<SequenceTiles>(shape.folding_sequences)),
        folded_tiles(arena.take<StateTile>(shape.folding_sequences * kMostFoldedTiles)),
        positions(arena.take<RowMove>(limits.is_encoder ? shape.rows : 0)),
        token_types(arena.take<RowMove>(limits.is_encoder ? shape.rows : 0)),
        page_table(arena.take<PageId>(listed_pages)) {}

  void write_padding(const BatchShape& shape, int real_sequences) const;
  void write_tokens_and_pages(const Step& step, const TokenPlaces& places) const;
  void write_next_tokens(const Step& step, const BatchShape& shape, const TokenPlaces& places) const;
  void write_segments(const Step& step, const BatchShape& shape) const;
  void write_outputs(const Step& step, const BatchShape& shape) const;
  void write_tiles(const Step& step, const BatchShape& shape) const;
  void write_logs(const Step& step, int rows_per_log) const;

  TokenId* tokens;
  TokenId* next_tokens;
  Paging full;
  Paging window;
  SequenceTiles* sequence_tiles;
  StateTile* tiles;
  int32_t* picked_rows;
  RowMove* to_log;
  SequenceTiles* folded_sequences;
  StateTile* folded_tiles;
  RowMove* positions;
  RowMove* token_types;
  PageId* page_table;  // Last, so that no address in a graph depends on its length.
};

void BatchUploader::Arrays::write_padding(const BatchShape& shape, int real_sequences) const {
  std::fill_n(tokens, shape.rows, 0);
  std::fill_n(picked_rows, shape.outputs, 0);
  for (int row = real_sequences; row < shape.sequences; ++row) {
    for (const Paging& paging : {full, window}) {
      paging.places[row] = {.position = 0, .page = -1};
      paging.sequences[row] = {.first_row = row, .rows = 0, .length = 0, .first_page = 0};
    }
    sequence_tiles[row] = {.first_tile = row, .tiles = 1, .from = kNoState};
    tiles[row] = {.sequence = row, .first_row = row, .rows = 0, .save_to = kNoState};
  }
}

void BatchUploader::Arrays::write_tokens_and_pages(const Step& step, const TokenPlaces& places) const {
  int first_page = 0;
  place_chunks(step, [&](const Chunk& chunk, int sequence, int first_row) {
    const int rows = chunk.rows();
    for (int i = 0; i < rows; ++i) tokens[first_row + i] = token_at(chunk, i, places);
    for (const auto& [paging, pages] : {std::pair{full, chunk.pages}, {window, chunk.window_pages}}) {
      if (pages.empty()) continue;
      paging.sequences[sequence] = {first_row, rows, chunk.start + rows, first_page};
      write_page_table(pages, page_table + first_page);
      first_page += static_cast<int>(pages.size());
      for (int i = 0; i < rows; ++i) {
        const int position = chunk.start + i;
        paging.places[first_row + i] = {position, pages[position / kPageTokens],
                                        rope_offsets_at(chunk.image_grids, position)};
      }
    }
  });
}

void BatchUploader::Arrays::write_next_tokens(const Step& step, const BatchShape& shape,
                                              const TokenPlaces& places) const {
  std::fill_n(next_tokens, shape.rows, 0);
  place_chunks(step, [&](const Chunk& chunk, int /*sequence*/, int first_row) {
    for (int i = 0; i < chunk.rows(); ++i) next_tokens[first_row + i] = token_after(chunk, i, places);
  });
}

// Rows of padding belong to no sequence. They pass through the products, and no other row sees them.
void BatchUploader::Arrays::write_segments(const Step& step, const BatchShape& shape) const {
  for (int row = 0; row < shape.rows; ++row) positions[row] = token_types[row] = {0, row};
  place_chunks(step, [&](const Chunk& chunk, int sequence, int first_row) {
    const int rows = chunk.rows();
    full.sequences[sequence] = {first_row, rows, rows - chunk.segments.unseen, 0};
    for (int i = 0; i < rows; ++i) {
      positions[first_row + i] = {i, first_row + i};
      token_types[first_row + i] = {i < rows - chunk.segments.second_text ? 0 : 1, first_row + i};
    }
  });
}

void BatchUploader::Arrays::write_outputs(const Step& step, const BatchShape& shape) const {
  int32_t* next_sampled = picked_rows;
  int32_t* next_hidden = picked_rows + shape.samples;
  place_chunks(step, [&](const Chunk& chunk, int /*sequence*/, int first_row) {
    int32_t*& next = chunk.want == Want::kTokens ? next_sampled : next_hidden;
    const int end = first_row + (chunk.want == Want::kFirstRow ? 1 : chunk.rows()) - shape.output_rows.first;
    for (int row = end - chunk.samples; row < end; ++row) *next++ = row;
  });
}

void BatchUploader::Arrays::write_tiles(const Step& step, const BatchShape& shape) const {
  int next_tile = shape.decode_rows;
  place_chunks(step, [&](const Chunk& chunk, int sequence, int first_row) {
    const bool decodes = chunk.rows() == 1;
    sequence_tiles[sequence] =
        StateRun::of_own_rows(chunk).write_tiles(tiles, decodes ? sequence : next_tile, sequence, first_row);
    if (!decodes) next_tile += sequence_tiles[sequence].tiles;
  });
}

void BatchUploader::Arrays::write_logs(const Step& step, int rows_per_log) const {
  RowMove* next_logged = to_log;
  place_chunks(step, [&](const Chunk& chunk, int sequence, int first_row) {
    const int log = chunk.log * rows_per_log;
    if (chunk.tentative > 0) {
      STOKER_CHECK(chunk.rows() <= rows_per_log);
      for (int i = 0; i < chunk.rows(); ++i) *next_logged++ = {first_row + i, log + i};
    }
    folded_sequences[sequence] = {.tiles = 0, .from = kNoState};
    if (chunk.folded == 0) return;
    folded_sequences[sequence] =
        StateRun::of_folded_rows(chunk).write_tiles(folded_tiles, sequence * kMostFoldedTiles, sequence, log);
  });
}

BatchShape BatchShape::of(const Step& step) {
  constexpr int kLongContextTokens = 16384;
  BatchShape shape{.sequences = static_cast<int>(step.chunks.size())};
  IndexRange& outputs = shape.output_rows;
  int outputs_end = 0;
  int64_t decoded_context = 0;
  place_chunks(step, [&](const Chunk& chunk, int /*sequence*/, int first_row) {
    shape.rows += chunk.rows();
    shape.decode_rows += chunk.rows() == 1 ? 1 : 0;
    decoded_context += chunk.rows() == 1 ? chunk.start : 0;
    shape.most_rows = std::max(shape.most_rows, chunk.rows());
    shape.tiles += StateRun::of_own_rows(chunk).tile_count();
    if (chunk.tentative > 0) shape.logged_rows += chunk.rows();
    if (chunk.tentative > 0 || chunk.folded > 0) shape.folding_sequences = shape.sequences;
    if (chunk.samples == 0) return;
    const int end = first_row + chunk.rows();
    const int first = chunk.want == Want::kFirstRow ? first_row : end - chunk.samples;
    outputs.first = shape.outputs == 0 ? first : std::min(outputs.first, first);
    outputs_end = std::max(outputs_end, end);
    shape.outputs += chunk.samples;
    if (chunk.want == Want::kTokens) shape.samples += chunk.samples;
  });
  outputs.count = outputs_end - outputs.first;
  shape.decodes_long_contexts =
      decoded_context >= kLongContextTokens && shape.decode_rows <= kMostLongDecodes;
  return shape;
}

BatchShape BatchShape::of_decodes(int rows, bool has_long_contexts) {
  return {.rows = rows,
          .sequences = rows,
          .decode_rows = rows,
          .most_rows = 1,
          .decodes_long_contexts = has_long_contexts,
          .tiles = rows,
          .outputs = rows,
          .samples = rows,
          .output_rows = {0, rows}};
}

BatchShape BatchShape::of_texts(int rows, int sequences) {
  return {.rows = rows,
          .sequences = sequences,
          .most_rows = rows,
          .tiles = sequences,
          .outputs = rows,
          .output_rows = {0, rows}};
}

size_t BatchUploader::device_bytes(const StepLimits& limits) {
  const bool has_logs = limits.tentative > 0;
  const size_t pools = limits.window > 0 ? 2 : 1;
  // A sequence's first and last tile may be of any size; the others have at least a page.
  const BatchShape largest{.rows = limits.tokens,
                           .sequences = limits.sequences,
                           .tiles = 2 * limits.sequences + limits.tokens / kPageTokens,
                           .outputs = std::max(limits.tokens, limits.samples),
                           .logged_rows = has_logs ? limits.tokens : 0,
                           .folding_sequences = has_logs ? limits.sequences : 0};
  return arena_bytes<Arrays>(largest, limits,
                             pools * limits.sequences * divide_up(limits.sequence_length, kPageTokens));
}

BatchUploader::BatchUploader(Device& device, const StepLimits& limits)
    : device_(device),
      limits_(limits),
      destination_(device.allocate(device_bytes(limits))),
      staging_{device.allocate_staging(device_bytes(limits)), device.allocate_staging(device_bytes(limits))} {
}

Batch BatchUploader::upload(const Step& step, const BatchShape& shape) {
  STOKER_CHECK(shape.rows <= limits_.tokens);
  size_t listed_pages = 0;
  for (const Chunk& chunk : step.chunks) listed_pages += chunk.pages.size() + chunk.window_pages.size();
  const int rows_per_log = limits_.tentative + 1;
  const TokenPlaces places(limits_);

  std::swap(staging_[0], staging_[1]);
  Arena staging(staging_[0].get());
  const Arrays staged(staging, shape, limits_, listed_pages);
  staged.write_padding(shape, static_cast<int>(step.chunks.size()));
  staged.write_tokens_and_pages(step, places);
  if (limits_.has_draft_head) staged.write_next_tokens(step, shape, places);
  staged.write_outputs(step, shape);
  if (limits_.is_encoder) {
    staged.write_segments(step, shape);
  } else {
    staged.write_tiles(step, shape);
  }
  if (shape.folding_sequences > 0) staged.write_logs(step, rows_per_log);
  device_.upload(destination_.get(), staging_[0].get(), staging.bytes());

  const auto arrays = lay_out<Arrays>(destination_.get(), shape, limits_, listed_pages);
  Batch batch{.rows = shape.rows,
              .sequences = shape.sequences,
              .decode_rows = shape.decode_rows,
              .most_rows = shape.most_rows,
              .decodes_long_contexts = shape.decodes_long_contexts,
              .tokens = arrays.tokens,
              .next_tokens = arrays.next_tokens,
              .full = {arrays.full.places, arrays.full.sequences},
              .window = {arrays.window.places, arrays.window.sequences},
              .page_table = arrays.page_table,
              .tiling = {arrays.sequence_tiles, arrays.tiles, shape.sequences, shape.tiles, shape.decode_rows,
                         shape.most_rows},
              .to_log = {arrays.to_log, shape.logged_rows},
              .folding = {arrays.folded_sequences, arrays.folded_tiles, shape.folding_sequences,
                          shape.folding_sequences * kMostFoldedTiles, 0, rows_per_log},
              .positions = arrays.positions,
              .token_types = arrays.token_types,
              .outputs = shape.outputs,
              .samples = shape.samples,
              .output_rows = shape.output_rows,
              .picked_rows = arrays.picked_rows};
  place_chunks(step, [&](const Chunk& chunk, int /*sequence*/, int first_row) {
    batch.longest = std::max(batch.longest, chunk.start + chunk.rows());
    for (const auto& [row, numbers] : chunk.embeddings)
      batch.embeddings.push_back({first_row + row, numbers});
  });
  return batch;
}

}  // namespace stoker
