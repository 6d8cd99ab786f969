#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string_view>

#include "blocks/vision.h"
#include "image/processor.h"
#include "models/spec.h"

namespace stoker {

// A model's vision encoder, and how images enter its prompts. Like a ModelSpec, it has read no weights.
struct VisionSpec {
  VisionSpec() = default;
  VisionSpec(const VisionSpec&) = delete;

  // From a PatchEmbedding to a PatchMerger. Only its width and its blocks mean anything.
  ModelSpec tower;
  int embedding_width = 0;
  ImageProcessor processor;
  PixelStatistics statistics;
  bool has_grid_positions = false;  // An image's tokens have those of an ImageGrid.

  // The token that the chat template writes for an image. Only a folder states its id.
  std::string_view placeholder;
  std::optional<TokenId> placeholder_id;

  const Checkpoint* own_file = nullptr;  // Null if it is in the model's files.
  std::deque<StoredTensor> reshaped;     // Convolutions as matrices. The blocks point to them.
};

// Whether a GGUF of this model may have an mmproj file that Stoker can use.
bool family_reads_images(const ModelSpec& model);

// From the model's own folder, or from an mmproj file. Null for a folder without a vision encoder, or of a
// family whose encoder is not implemented. Throws Error, also for a file that belongs to another model.
std::shared_ptr<const VisionSpec> read_vision_spec(const Checkpoint& checkpoint, const ModelSpec& model);

// In the order of loading.
std::vector<Weight> weights_of(const VisionSpec& vision);

}  // namespace stoker
