#pragma once

#include <vector>

#include "blocks/gated_delta_net.h"
#include "models/decoder.h"

namespace stoker {

// Reads the gated DeltaNet layers of a model whose other layers have attention. All methods throw Error.
class DeltaNetReader {
 public:
  // Reads the heads' shape, and which layers are meant.
  explicit DeltaNetReader(Decoder& decoder);

  bool has(int layer) const;
  GatedDeltaNet read(int layer, bool has_sigmoid_gate = false) const;

 private:
  std::vector<WeightView> read_input(int layer) const;
  std::vector<WeightView> read_by_key_head(int layer, Spelling name,
                                           std::initializer_list<int> part_rows) const;

  Decoder& decoder_;
  DeltaNetShape shape_;
  int attention_interval_ = 0;
  std::vector<bool> listed_;  // For each layer, whether it is recurrent. If the file lists them, that wins.
};

}  // namespace stoker
