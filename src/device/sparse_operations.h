#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "device/operations.h"

// The arguments of sparse attention. An indexer gives each complete group of tokens one key, and each token
// a few queries. A token then attends to its best groups, and to what it has of an unfinished one.
namespace stoker {

// The indexer's share of each page, in half precision: the key of each group, and then the raw keys of all
// tokens but the last of each group. The RoPE offsets of each group's first token follow. Those two let a
// later step complete a group, or complete it anew after a rollback.
struct IndexPages {
  std::byte* data;  // Page 0.
  size_t page_stride;

  static constexpr size_t page_bytes(const IndexShape& shape) {
    return round_up<size_t>(sizeof(uint16_t) * kPageTokens * shape.head_dim +
                                sizeof(RopeOffsets) * (kPageTokens / shape.group_tokens),
                            128);
  }

  // `position` is that of any token of the group.
  constexpr uint16_t* group_key(const IndexShape& shape, PageId page, int position) const {
    return row(shape, page, position % kPageTokens / shape.group_tokens);
  }

  constexpr uint16_t* raw_key(const IndexShape& shape, PageId page, int position) const {
    const int token = position % kPageTokens;
    return row(shape, page, kPageTokens / shape.group_tokens + token - token / shape.group_tokens);
  }

  constexpr RopeOffsets* first_offsets(const IndexShape& shape, PageId page, int position) const {
    void* first = row(shape, page, kPageTokens);
    return static_cast<RopeOffsets*>(first) + position % kPageTokens / shape.group_tokens;
  }

  constexpr uint16_t* row(const IndexShape& shape, PageId page, int index) const {
    void* first = data + page * page_stride;
    return static_cast<uint16_t*>(first) + index * shape.head_dim;
  }
};

// The sequences of a step, in the order of their rows.
struct StepSequences {
  const SequenceRows* sequences;
  int count;

  // A row of padding lies beyond the rows of the sequence that this returns.
  constexpr SequenceRows of_row(int row) const {
    int found = 0;
    for (int end = count; end - found > 1;) {
      const int middle = (found + end) / 2;
      (sequences[middle].first_row <= row ? found : end) = middle;
    }
    return sequences[found];
  }
};

// How many tokens a row has behind it, itself included. 0 for padding.
constexpr int length_at(const SequenceRows& sequence, int row) {
  const int later_rows = sequence.first_row + sequence.rows - 1 - row;
  return later_rows < 0 ? 0 : sequence.length - later_rows;
}

// Normalises and rotates the indexer's queries. The key of a group is the mean of its raw keys, normalised,
// and rotated by the position of its first token. RoPE pairs the halves of the rotated dimensions.
struct IndexTokensArgs {
  PartialSums projected;  // From `first_column` on: all queries, then the raw key.
  int first_column;
  IndexShape shape;
  const float* query_norm;  // [head_dim]
  const float* key_norm;    // [head_dim]
  float epsilon;
  const float* frequencies;  // [rotated_pairs]
  int rotated_pairs;
  float magnitude;
  const TokenPlace* places;  // [tokens]
  StepSequences sequences;
  IndexPages pages;
  Activations query;  // [tokens, heads * head_dim], written in a form that only `select_groups` reads
  RopeSections sections = {};

  constexpr float angle(const TokenPlace& place, int pair) const {
    return static_cast<float>(place.position + place.rope_offsets.of_pair(pair, sections)) *
           frequencies[pair];
  }

  // For a row that does not complete its group.
  constexpr void keep_offsets(const TokenPlace& place) const {
    if (place.position % shape.group_tokens == 0)
      *pages.first_offsets(shape, place.page, place.position) = place.rope_offsets;
  }

  // For a row that does: the place of the group's first token. `first_row` is that of its sequence.
  constexpr TokenPlace start_of_group(int row, int first_row) const {
    const int age = shape.group_tokens - 1;
    if (row - age >= first_row) return places[row - age];
    const TokenPlace& last = places[row];
    return {last.position - age, last.page, *pages.first_offsets(shape, last.page, last.position)};
  }
};

// A group's score is the sum over the heads of relu(query . key). Ties go to the earlier group.
struct SelectGroupsArgs {
  Activations query;
  IndexShape shape;
  IndexPages pages;
  const PageId* page_table;
  StepSequences sequences;
  int most_rows;  // Of any one sequence.
  int longest;    // No sequence has more tokens. 0 if that is not known.
  // [tokens, budget_groups], written: the numbers of the best groups, in rising order. A token with fewer
  // complete groups gets them all, and the rest of its row is left unwritten.
  View<int32_t> selected;
};

// The tokens that one row attends to, in the order of their positions.
struct SelectedTokens {
  const int32_t* groups;
  int group_tokens;
  int in_groups;  // Tokens.
  int first_unfinished;
  int count;

  constexpr int position(int index) const {
    return index < in_groups ? groups[index / group_tokens] * group_tokens + index % group_tokens
                             : first_unfinished + index - in_groups;
  }
};

struct AttendSparseArgs {
  AttendArgs dense;  // Without a window.
  IndexShape index;
  View<const int32_t> selected;
  int longest;  // As in SelectGroupsArgs.

  constexpr StepSequences sequences() const { return {dense.sequences, dense.sequence_count}; }

  constexpr SelectedTokens tokens_of(int row, int length) const {
    const int unfinished = length % index.group_tokens;
    const int in_groups = std::min(length - unfinished, index.budget_groups * index.group_tokens);
    return {selected.row(row), index.group_tokens, in_groups, length - unfinished, in_groups + unfinished};
  }
};

}  // namespace stoker
