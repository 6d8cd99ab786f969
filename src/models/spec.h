#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"
#include "blocks/block.h"
#include "formats/stored_tensor.h"
#include "models/pooler.h"

namespace stoker {

class Checkpoint;
struct VisionSpec;

// Points into the Checkpoint, which must outlive the spec.
using Weight = const StoredTensor*;

// What a model computes, as a list of blocks. Their shapes and types have been checked against each other,
// and none of their weights has been read.
struct ModelSpec {
  std::string family;
  int width = 0;
  int residual_streams = 1;
  std::shared_ptr<const NgramTable> ngram_table;  // If a layer has one.
  int vocab_size = 0;                             // Rows of the output matrix; the tokenizer may know fewer.
  int context_length = 0;
  Layer input;  // Runs on the device of the first layer.
  std::vector<Layer> layers;
  Layer output;  // Runs on the device of the last.
  // So does this, if the model has one: a layer that guesses tokens (multi-token prediction, MTP). It starts
  // with a DraftInput and ends with a FinalNorm, and shares the model's embedding and output matrix.
  Layer draft_head;
  std::string
      draft_head_fault;  // Why a head that the files have cannot be used. The model runs all the same.
  std::shared_ptr<const VisionSpec> vision;  // Null unless the model reads images.
  std::string vision_fault;                  // Why a vision encoder that the files have cannot be used.
  std::optional<Pooler> pooler;              // Set if the model embeds or reranks. It then generates nothing.
  bool is_encoder = false;                   // It has no state, and reads each text in one step.
  std::shared_ptr<const std::deque<StoredTensor>> rounded_tensors;  // What round_to_fp8 has added, if it ran.
};

// The tensors of a layer's weights, in the order of loading.
inline std::vector<Weight> weights_of(const Layer& layer) { return DeclaredLayer(layer).tensors(); }

// Each RoPE that the layers use, once.
std::vector<RopeSpec> ropes_of(const ModelSpec& spec);

// Throws Error for a family, a setting or a weight type that the engine does not implement.
ModelSpec read_model_spec(const Checkpoint& checkpoint);

bool family_has_draft_heads(const ModelSpec& spec);

// From a file that may hold nothing else. Throws Error if it has no head, or one for another kind of model.
Layer read_draft_head(const Checkpoint& checkpoint, const ModelSpec& model);

}  // namespace stoker
