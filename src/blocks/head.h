#pragma once

#include "blocks/block.h"
#include "blocks/splitter.h"

namespace stoker {

// Turns the hidden states of the sampled rows into logits.
struct LanguageHead {
  MatrixWeight matrix;  // [vocab, width]
  // If `cap` is above zero, the logits become cap * tanh(logits * scale / cap).
  float cap = 0;
  float scale = 1;

  void declare(Declarations& declarations) { declarations.add(matrix, Declarations::MatrixUse::kLogits); }
  void split(Splitter& splitter) { splitter.cut_vocabulary(matrix); }

  void run(Device& device, const Batch& batch, Streams& streams) const {
    if (batch.samples == 0) return;
    streams.output = matrix.multiply(device, {streams.input.data, batch.samples, streams.input.columns});
    if (cap == 0) return;
    device.cap_logits({streams.output, scale, cap});
    streams.output.parts = 1;
  }
};

}  // namespace stoker
