#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/index_range.h"
#include "device/operations.h"
#include "device/patch_operations.h"

namespace stoker {

// A step as blocks see it: the tokens of several sequences, as rows. Pointers are to device memory, and
// counts include padding. A graph freezes all that is not behind a pointer.
struct Batch {
  // Where the rows' keys and values go, and where those of their sequences lie.
  struct Paging {
    const TokenPlace* places;       // [rows]
    const SequenceRows* sequences;  // [sequences]
  };

  // Rows cut up for the gated delta rule, with the states that they start from and end in.
  struct Tiling {
    const SequenceTiles* sequences;
    const StateTile* tiles;
    int sequence_count;
    int tile_count;
    int decode_rows;
    int most_rows;
  };

  struct RowMoves {
    const RowMove* moves;
    int count;
  };

  // Rows whose embeddings come with the request.
  struct GivenRows {
    int first_row;
    std::span<const float> numbers;  // In host memory.
  };

  int rows;
  int sequences;
  int decode_rows;             // Sequences of a single row. They come first.
  int most_rows;               // Of any one sequence.
  bool decodes_long_contexts;  // As in AttendArgs.
  int longest;  // No sequence has more tokens. 0 if that is not known. A graph must not rely on it.
  bool is_captured;

  const TokenId* tokens;       // [rows]
  const TokenId* next_tokens;  // [rows], for a draft head: the token after each. Valid after sampling.
  const TokenId* token_table;  // For those two, as EmbedArgs has it.
  std::vector<GivenRows> embeddings;

  Paging full;
  Paging window;  // The same as `full`, unless layers with a window have a pool of their own.
  const PageId* page_table;

  Tiling tiling;
  RowMoves to_log;  // The rows of tentative chunks.
  Tiling
      folding;  // Over the log: its rows that an earlier step has accepted. No sequences if there are none.

  // [rows], for an encoder: from the row of each token's position, or of its type, to the token's own.
  const RowMove* positions;
  const RowMove* token_types;

  // For a vision encoder, whose rows are the patches of one image.
  const uint8_t* pixels;
  PatchGrid patches;

  // The step returns `outputs` rows: first `samples` rows of logits, then hidden rows.
  int outputs;
  int samples;
  IndexRange output_rows;      // Covers them all.
  const int32_t* picked_rows;  // [outputs], counted from the start of `output_rows`
};

}  // namespace stoker
