#pragma once

#include <string_view>

#include "blocks/moe.h"
#include "models/source.h"

namespace stoker {

// What a family calls the matrices of one expert in safetensors.
struct ExpertNames {
  std::string_view gate, up, down;
};

// Reads the experts of a layer in any form that they are saved in: a tensor for each matrix of each expert,
// three stacks, or two stacks with gate and up fused. All methods throw Error.
class ExpertsReader {
 public:
  // Reads how many experts there are, and how many a token uses.
  ExpertsReader(ModelSource& source, int width, int hidden, bool normalizes, ExpertNames names);

  Moe read(int layer) const;
  // For experts that lie in the layer itself, with no block around them, as Gemma 4's do.
  Moe read_bare_experts(int layer, std::string_view router) const;
  // gpt-oss's: in safetensors the rows of gate and up alternate, and everything has a bias.
  Moe read_with_biases(int layer) const;
  Moe read_with_shared(int layer, int shared_hidden) const;

 private:
  Moe with_router(int layer, std::string_view router, std::vector<StoredExpert> experts) const;
  std::vector<StoredExpert> read_stacks(int layer, std::string_view prefix) const;
  std::vector<StoredExpert> read_alternating(int layer) const;
  std::vector<StoredExpert> read_separate(int layer, std::string_view prefix) const;

  ModelSource& source_;
  int width_;
  int hidden_;
  bool normalizes_;
  ExpertNames names_;
  int count_;
  int used_;
};

}  // namespace stoker
