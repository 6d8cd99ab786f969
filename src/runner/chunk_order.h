#pragma once

#include <algorithm>

#include "device/operations.h"
#include "runner/token_places.h"
#include "step/step.h"

// How a step's chunks become the rows of a batch.
namespace stoker {

// Calls `visit(chunk, sequence, first_row)` in the step's order. Chunks of one row get the first places,
// where the decode kernels expect them.
void place_chunks(const Step& step, auto visit) {
  int next_decode = 0;
  int next_sequence = static_cast<int>(std::ranges::count(step.chunks, 1, &Chunk::rows));
  int next_row = next_sequence;
  for (const Chunk& chunk : step.chunks) {
    if (chunk.rows() == 1) {
      visit(chunk, next_decode, next_decode);
      ++next_decode;
    } else {
      visit(chunk, next_sequence++, next_row);
      next_row += chunk.rows();
    }
  }
}

// An id, or a reference to a token that only the device knows.
inline TokenId token_at(const Chunk& chunk, int row, const TokenPlaces& places) {
  if (chunk.tokens.empty()) return token_reference(places.of_input(chunk.slot, 0));
  return chunk.tokens[row] == kHeadGuess ? token_reference(places.of_input(chunk.slot, row))
                                         : chunk.tokens[row];
}

}  // namespace stoker
