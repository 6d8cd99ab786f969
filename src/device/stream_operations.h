#pragma once

#include <cstddef>
#include <cstdint>

#include "device/operations.h"

// The arguments of the operations on several residual streams. `stream_norm` below is an RMS norm of each
// stream alone, with weights of its own: [streams, width].
namespace stoker {

constexpr int kMostStreams = 4;

// A hyper-connection. After `pending` has been added,
//   n = stream_norm(residual);  [low, inject] = down . n / streams
//   out = the mean over the streams of n * sigmoid(up . silu(low))
//   injection = 2 * sigmoid(inject)
// Its products end the life of earlier partial sums.
struct MixStreamsArgs {
  InjectArgs pending;  // Its addend may have no data. Its injection is overwritten if `down` has those rows.
  const float* norm;
  float epsilon;
  const Matrix* down;  // [rank, streams * width], or with one more row for each stream
  const Matrix* up;    // [streams * width, rank]
  // If set, out's row i comes from row picked_rows[i]. There is then neither an addend nor an injection.
  const int32_t* picked_rows;
  Activations normalized;  // [tokens, streams * width], scratch
  Activations low_rank;    // [tokens, rank], scratch
  Activations out;         // [tokens, width]
};

constexpr float kLeastNgramScore = 1e-6F;

// Lets each stream decide how much it takes of a token's n-gram embedding:
//   a = stream_norm(keys) . stream_norm(residual) / sqrt(width)
//   v = value * sigmoid(sign(a) * sqrt(max(|a|, kLeastNgramScore)))
//   residual += v;  out = stream_norm(v)
struct GateNgramsArgs {
  PartialSums keys_and_value;  // [tokens, (streams + 1) * width]
  ResidualStreams residual;
  const float* key_norm;
  const float* query_norm;
  const float* out_norm;
  float epsilon;
  View<float> out;  // [tokens, streams * width]
};

// A causal convolution of each channel alone, whose taps lie `dilation` tokens apart:
//   residual += silu(convolution(inputs))
// A state holds the last inputs, oldest first: [history(), channels].
struct ConvolveArgs {
  View<float> inputs;  // [tokens, streams * width]
  const float* taps;   // [channels, kConvolutionTaps]; the last tap is for the token itself
  int dilation;
  RecurrentStates states;
  const SequenceTiles* sequences;  // [sequence_count]
  const StateTile* tiles;          // [tile_count]
  int sequence_count;
  int tile_count;
  ResidualStreams residual;  // If it has no data, only the states advance.

  constexpr int history() const { return (kConvolutionTaps - 1) * dilation; }

  constexpr float& saved(StateId state, int age_rank, int channel) const {
    void* first = states.data + state * states.state_stride;
    return static_cast<float*>(first)[age_rank * inputs.columns + channel];
  }

  // `row` may lie up to history() rows before the sequence's first.
  constexpr float input(const SequenceTiles& sequence, int row, int channel) const {
    const int offset = row - tiles[sequence.first_tile].first_row;
    if (offset >= 0) return inputs.row(row)[channel];
    return sequence.from == kNoState ? 0 : saved(sequence.from, history() + offset, channel);
  }

  constexpr float convolved(const SequenceTiles& sequence, int row, int channel) const {
    float sum = 0;
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      sum +=
          taps[channel * kConvolutionTaps + tap] * input(sequence, row - history() + tap * dilation, channel);
    }
    return sum;
  }

  // Only once all rows have been convolved, since a sequence may end in the state that it starts from.
  constexpr void save_states(const SequenceTiles& sequence, int channel) const {
    for (int index = 0; index < sequence.tiles; ++index) {
      const StateTile tile = tiles[sequence.first_tile + index];
      for (int i = 0; tile.save_to != kNoState && i < history(); ++i) {
        saved(tile.save_to, i, channel) =
            input(sequence, tile.first_row + tile.rows - history() + i, channel);
      }
    }
  }
};

}  // namespace stoker
